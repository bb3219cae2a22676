# Stops the build if the compiler, with this build's flags, would fuse or reorder float operations.
# It reads assembly and runs nothing, so it also works for another system or processor.
function(check_floats)
  set(config RELEASE)
  if(CMAKE_BUILD_TYPE)
    string(TOUPPER ${CMAKE_BUILD_TYPE} config)
  endif()
  set(given "${CMAKE_CXX_COMPILER_ARG1} -O2 ${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${config}}")
  separate_arguments(flags NATIVE_COMMAND "${given}")
  if(CMAKE_CXX_COMPILER_TARGET)
    list(APPEND flags --target=${CMAKE_CXX_COMPILER_TARGET})
  endif()
  if(APPLE AND CMAKE_OSX_ARCHITECTURES)
    list(APPEND flags -arch ${CMAKE_OSX_ARCHITECTURES})
  endif()
  set(listing ${PROJECT_BINARY_DIR}/floats.s)
  set(own -fno-lto -w -S -o${listing})
  if(PROCESSOR MATCHES "${X86}")
    list(APPEND own -mfma)
  endif()
  list(TRANSFORM own PREPEND "${GNU_FLAG}")

  file(REMOVE ${listing})
  execute_process(
    COMMAND ${CMAKE_CXX_COMPILER} ${flags} ${own} floats.cpp
    WORKING_DIRECTORY ${CMAKE_CURRENT_FUNCTION_LIST_DIR}
    RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(failed)
    message(FATAL_ERROR "The compiler's float arithmetic did not pass its check:\n${said}")
  endif()

  file(READ ${listing} assembly)
  set(faults "")
  # The names on x86, ARM, RISC-V, LoongArch, POWER and IBM Z.
  if(assembly MATCHES "\n[ \t]+(v?fn?m(add|sub)|fml[as]|xsn?m(add|sub)|maeb|wfma)")
    list(APPEND faults "fuse products and sums")
  endif()
  foreach(kept the_order_of_sums divisions the_sign_of_zero values_that_are_not_finite)
    if(NOT assembly MATCHES keeps_${kept})
      string(REPLACE _ " " kept ${kept})
      list(APPEND faults "not keep ${kept}")
    endif()
  endforeach()
  if(faults)
    list(JOIN faults "\n  " faults)
    message(FATAL_ERROR "The results would differ from those of other builds. The compiler would\n"
                        "  ${faults}\nRemove flags such as -ffast-math, -Ofast, -ffp-contract=fast "
                        "and /fp:fast from CXXFLAGS, or use GCC or Clang. The flags are:\n  ${given}")
  endif()
endfunction()
