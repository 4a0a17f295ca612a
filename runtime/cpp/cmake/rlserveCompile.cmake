# rlserve_compile(<name> <policy.onnx> [FMA] [EXTRAS <extra>...])
#
# Adds the static library <name>, whose header is <name>.h. It is compiled again when the policy or rlserve changes.
# This file stands alone, and needs only the `rlserve` command. Set RLSERVE_EXECUTABLE if that is not on the PATH.
function(rlserve_compile name policy)
    cmake_parse_arguments(PARSE_ARGV 2 arg FMA "" EXTRAS)
    if(DEFINED arg_UNPARSED_ARGUMENTS)
        message(FATAL_ERROR "rlserve_compile takes FMA and EXTRAS, and not: ${arg_UNPARSED_ARGUMENTS}")
    endif()
    find_program(RLSERVE_EXECUTABLE rlserve NO_CMAKE_FIND_ROOT_PATH REQUIRED)
    get_filename_component(policy "${policy}" ABSOLUTE)
    set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}_policy")
    list(TRANSFORM arg_EXTRAS PREPEND --extras=)
    add_custom_command(
        OUTPUT "${folder}/${name}.c" "${folder}/${name}.h"
        COMMAND "${RLSERVE_EXECUTABLE}" compile "${policy}" -o "${folder}" --name=${name} ${arg_EXTRAS}
            $<$<BOOL:${arg_FMA}>:--fma>
        DEPENDS "${policy}" "${RLSERVE_EXECUTABLE}"
        COMMAND_EXPAND_LISTS VERBATIM)

    add_library(${name} STATIC "${folder}/${name}.c")
    target_include_directories(${name} PUBLIC "${folder}")
    if(NOT CMAKE_C_COMPILER_LOADED)
        set_source_files_properties("${folder}/${name}.c" PROPERTIES LANGUAGE CXX)
    endif()
    if(NOT CMAKE_SYSTEM_NAME STREQUAL Generic) # So that it can go into a plug-in, except on bare metal.
        set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    endif()
    if(NOT MSVC) # With no build type, which is colcon's default too, CMake would not optimise.
        target_compile_options(${name} PRIVATE -fno-fast-math -ffp-contract=off $<$<CONFIG:>:-O2>)
    endif()
endfunction()
