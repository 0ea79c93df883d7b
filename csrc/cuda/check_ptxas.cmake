# Runs the nvcc command after `--`, and fails when ptxas reports a spill or a serialised wgmma:
# either leaves a kernel that is right but far slower, which no test would notice.
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  list(APPEND command "${CMAKE_ARGV${index}}")
endforeach()
execute_process(COMMAND ${command} RESULT_VARIABLE failed ERROR_VARIABLE report)
if(failed OR report MATCHES "[1-9][0-9]* bytes spill|Potential Performance Loss")
  message(NOTICE "${report}")
  message(FATAL_ERROR "nvcc failed, spilled registers or serialised wgmma: see its report above. "
                      "packattn is built with CUDA 13.0; PACKATTN_CUDA=0 builds it without CUDA.")
endif()
