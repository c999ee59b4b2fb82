# A toolchain for FATWOOD_TARGET, such as x86_64-windows-gnu or aarch64-macos.11.0, from any system.
#
# `pip install ziglang` brings Clang, its linker, and each system's headers and import libraries.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FATWOOD_TARGET FATWOOD_ZIG)
if(NOT FATWOOD_ZIG)
  find_program(Python_EXECUTABLE NAMES python python3 REQUIRED)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ziglang; print(ziglang.__path__[0], end='')"
                  OUTPUT_VARIABLE folder COMMAND_ERROR_IS_FATAL ANY)
  find_program(FATWOOD_ZIG zig PATHS ${folder} NO_DEFAULT_PATH REQUIRED)
endif()

if(FATWOOD_TARGET MATCHES windows AND NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
elseif(FATWOOD_TARGET MATCHES macos)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_INSTALL_NAME_TOOL "" CACHE FILEPATH "")
  set(CMAKE_BUILD_WITH_INSTALL_NAME_DIR ON)
  set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
endif()

set(CMAKE_C_COMPILER ${FATWOOD_ZIG} cc -target ${FATWOOD_TARGET})
set(CMAKE_C_FLAGS_INIT "-g0 -fno-sanitize=undefined") # Zig has both on by default.
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_C_ARCHIVE_CREATE "\"${FATWOOD_ZIG}\" ar qcs <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_APPEND "\"${FATWOOD_ZIG}\" ar qs <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_FINISH "")
