# The architectures of the GPUs in the topology of AMD's driver, which writes gfx90a as 90010.
function(mla_find_amd_gpus topology result)
  set(found "")
  file(GLOB nodes ${topology}/nodes/*/properties)
  foreach(node IN LISTS nodes)
    # A container may not read the nodes of GPUs that it was not given.
    execute_process(COMMAND cat ${node} OUTPUT_VARIABLE properties ERROR_QUIET)
    if(properties MATCHES "gfx_target_version ([1-9][0-9]*)")
      math(EXPR major "${CMAKE_MATCH_1} / 10000")
      math(EXPR rest "256 + ${CMAKE_MATCH_1} / 100 % 100 * 16 + ${CMAKE_MATCH_1} % 100"
        OUTPUT_FORMAT HEXADECIMAL)
      string(SUBSTRING ${rest} 3 2 rest)
      list(APPEND found gfx${major}${rest})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES found)
  set(${result} "${found}" PARENT_SCOPE)
endfunction()
