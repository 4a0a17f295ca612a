# Both are looked for under CMAKE_PREFIX_PATH, unless the application has already made their targets.
if(NOT TARGET nlohmann_json::nlohmann_json)
    find_package(nlohmann_json 3.9 REQUIRED)
endif()

# By its files, since builds of onnxruntime differ in where their headers lie and whether they bring a CMake package.
if(NOT TARGET onnxruntime::onnxruntime)
    find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
    find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
    add_library(onnxruntime::onnxruntime UNKNOWN IMPORTED)
    # conda-forge's build needs the newer libstdc++ that lies beside it.
    get_filename_component(ONNXRUNTIME_LIBRARY_DIR ${ONNXRUNTIME_LIBRARY} DIRECTORY)
    set_target_properties(onnxruntime::onnxruntime PROPERTIES INTERFACE_LINK_DIRECTORIES ${ONNXRUNTIME_LIBRARY_DIR}
        IMPORTED_LOCATION ${ONNXRUNTIME_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${ONNXRUNTIME_INCLUDE_DIR})
endif()
