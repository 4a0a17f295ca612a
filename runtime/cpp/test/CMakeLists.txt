cmake_minimum_required(VERSION 3.20)
project(rlserve_tests CXX)

find_package(rlserve REQUIRED)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE rlserve::rlserve)
set_target_properties(driver PROPERTIES NO_SYSTEM_FROM_IMPORTED ON)
target_include_directories(driver SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_compile_options(driver PRIVATE -Wall -Wextra -Wpedantic -Werror)
