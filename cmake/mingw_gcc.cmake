# What MinGW's GCC needs to make right code for the C runtime of Windows 10, which is also Python's.

# It spills AVX vectors to a stack that it has not aligned, and checks formats against an older runtime.
add_compile_options(-Wa,-muse-unaligned-vector-move -Wno-format)
add_compile_definitions(_UCRT __MSVCRT_VERSION__=0xE00)

# MinGW would replace these with its own for the x87, whose sines of large angles have no right digit.
set(math ${CMAKE_BINARY_DIR}/ucrt_math)
file(WRITE ${math}.def "LIBRARY ucrtbase.dll\nEXPORTS\nsin\ncos\nexp\nlog\npow\natan2\n")
execute_process(COMMAND ${CMAKE_DLLTOOL} --input-def ${math}.def --output-lib ${math}.a COMMAND_ERROR_IS_FATAL ANY)

add_link_options(-nodefaultlibs)
set(CMAKE_C_STANDARD_LIBRARIES
    "\"${math}.a\" -Wl,--start-group -lmingw32 -lgcc -lgcc_eh -lucrt -lmingwex -lkernel32 -Wl,--end-group")
