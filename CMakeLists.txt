cmake_minimum_required(VERSION 3.18)
project(fatwood C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER core_sources EXCLUDE REGEX "/src/python/")
add_library(fatwood_core STATIC ${core_sources})
target_include_directories(fatwood_core PUBLIC src)
