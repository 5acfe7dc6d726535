# The build finds a machine's AMD GPUs. Takes WORK, a folder for a topology like the driver's.
include(${CMAKE_CURRENT_LIST_DIR}/../cmake/AmdGpus.cmake)

file(REMOVE_RECURSE ${WORK})
set(node 0)
foreach(version 0 90010 90402 90402 100300 110501)
  file(WRITE ${WORK}/nodes/${node}/properties "simd_count 0\ngfx_target_version ${version}\nvendor_id 0\n")
  math(EXPR node "${node} + 1")
endforeach()

mla_find_amd_gpus(${WORK} found)
mla_find_amd_gpus(${WORK}/absent none)
if(NOT found STREQUAL "gfx90a;gfx942;gfx1030;gfx1151" OR none)
  message(FATAL_ERROR "found '${found}', and '${none}' with no driver")
endif()
