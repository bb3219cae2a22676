# An install from source leaves out the x86 tiers that its machine would never choose. Copied to
# another processor, it runs on the best tier that both have, with the same bits.
set(all_tiers ON)
if(SKBUILD AND NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_OSX_ARCHITECTURES)
  set(all_tiers OFF)
endif()
option(RLX_ALL_TIERS "Build every tier, as a wheel for other machines needs" ${all_tiers})

set(WANTED_TIERS "")  # An empty list stands for all.
if(NOT RLX_ALL_TIERS AND PROCESSOR MATCHES "${X86}")
  try_run(tiers_status tiers_compiled ${PROJECT_BINARY_DIR}/usable_tiers
          ${CMAKE_CURRENT_LIST_DIR}/usable_tiers.cpp
          COMPILE_DEFINITIONS -DRLX_X86 -DRLX_AVX_VNNI RUN_OUTPUT_VARIABLE usable)
  if(tiers_compiled AND tiers_status EQUAL 0)
    set(WANTED_TIERS ${usable})
    if(avx512 IN_LIST WANTED_TIERS)
      list(REMOVE_ITEM WANTED_TIERS avx512_bw)
    endif()
    message(STATUS "Building this machine's tiers (${WANTED_TIERS}); RLX_ALL_TIERS=ON builds all")
  endif()
endif()

# Gives a tier that is not wanted an empty table, which detect.cpp passes over.
function(leave_out_tier name)
  string(TOUPPER ${name}_TIER table)
  set(source ${PROJECT_BINARY_DIR}/without_${name}.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"tier.h\"\nconst rlx::Tier rlx::${table}{};\n")
  target_sources(kernels PRIVATE ${source})
endfunction()
