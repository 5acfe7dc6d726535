# The files of the operators beside attention, from the project's root, for those that are built:
#   MLA_OPERATOR_HOST    for the host compiler
#   MLA_OPERATOR_WAVE    GPU kernels that depend only on the size of a wave
#   MLA_OPERATOR_MATRIX  those with a matrix instruction
#   MLA_OPERATOR_HOPPER  those for sm_90a

set(MLA_OPERATOR_HOST src/api/left_out.cpp)
set(MLA_OPERATOR_WAVE "")
set(MLA_OPERATOR_MATRIX "")
set(MLA_OPERATOR_HOPPER "")

if(MLA_SELECT)
  list(APPEND MLA_OPERATOR_HOST src/api/select.cpp kernels/ops/select/cpu.cpp)
  list(APPEND MLA_OPERATOR_WAVE kernels/ops/select/rows.hip)
  list(APPEND MLA_OPERATOR_MATRIX kernels/ops/select/scores.hip)
  list(APPEND MLA_OPERATOR_HOPPER kernels/ops/select/hopper.cu)
endif()
if(MLA_SELECT OR MLA_VSA)
  list(APPEND MLA_OPERATOR_HOST kernels/ops/topk/cpu.cpp)
  list(APPEND MLA_OPERATOR_WAVE kernels/ops/topk/topk.hip)
endif()
if(MLA_VSA)
  list(APPEND MLA_OPERATOR_HOST src/api/video_attention.cpp src/api/vsa.cpp kernels/ops/vsa/cpu.cpp)
  list(APPEND MLA_OPERATOR_WAVE kernels/ops/vsa/vsa.hip)
endif()
if(MLA_SCAN)
  list(APPEND MLA_OPERATOR_HOST src/api/describe_scan.cpp src/api/scan.cpp kernels/ops/scan/cpu.cpp)
  list(APPEND MLA_OPERATOR_WAVE kernels/ops/scan/scan.hip)
endif()
if(MLA_BACKWARD)
  list(APPEND MLA_OPERATOR_HOST src/api/prefill_backward.cpp kernels/cpu/backward.cpp kernels/ops/backward/cpu.cpp)
  list(APPEND MLA_OPERATOR_WAVE kernels/hip/backward.hip kernels/ops/backward/steps.hip)
  if(MLA_VSA)
    list(APPEND MLA_OPERATOR_HOST src/api/vsa_backward.cpp)
  endif()
  if(MLA_SCAN)
    list(APPEND MLA_OPERATOR_HOST src/api/scan_backward.cpp)
  endif()
endif()
