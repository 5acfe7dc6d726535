# The library exports exactly the header's functions.

execute_process(COMMAND ${NM} -D --defined-only -j ${LIBRARY} OUTPUT_VARIABLE exported COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${exported}")
file(READ ${SOURCE}/include/mla/mla.h header)
string(REGEX MATCHALL "\nMLA_API [^(]*" declared "${header}")
list(TRANSFORM declared REPLACE ".* " "")
list(SORT exported)
list(SORT declared)
if(NOT exported STREQUAL declared)
  message(FATAL_ERROR "exported: ${exported}\ndeclared: ${declared}")
endif()
