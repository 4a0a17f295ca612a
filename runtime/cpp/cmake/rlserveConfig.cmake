include(${CMAKE_CURRENT_LIST_DIR}/rlserveCompile.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/rlserveDependencies.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/rlserveTargets.cmake)
