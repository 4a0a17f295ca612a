cmake_minimum_required(VERSION 3.20)
project(rlserve VERSION 0.2.0 LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/rlserveCompile.cmake)
include(cmake/rlserveDependencies.cmake)

add_library(rlserve INTERFACE)
add_library(rlserve::rlserve ALIAS rlserve)
target_compile_features(rlserve INTERFACE cxx_std_17)
target_include_directories(rlserve INTERFACE
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(rlserve INTERFACE onnxruntime::onnxruntime nlohmann_json::nlohmann_json)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/rlserve)
write_basic_package_version_file(rlserveConfigVersion.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS rlserve EXPORT rlserveTargets)
install(EXPORT rlserveTargets NAMESPACE rlserve:: DESTINATION ${package_dir})
install(FILES cmake/rlserveCompile.cmake cmake/rlserveConfig.cmake cmake/rlserveDependencies.cmake
    ${CMAKE_CURRENT_BINARY_DIR}/rlserveConfigVersion.cmake DESTINATION ${package_dir})
