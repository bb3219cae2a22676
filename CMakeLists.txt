cmake_minimum_required(VERSION 3.20)
project(rlx_run LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(NATIVE rlx_run/native)

add_library(kernels STATIC)
target_include_directories(kernels PUBLIC ${NATIVE})
find_package(Threads REQUIRED)
target_link_libraries(kernels PUBLIC Threads::Threads)

set(PROCESSOR ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(PROCESSOR ${CMAKE_OSX_ARCHITECTURES})
endif()
set(X86 "^(x86_64|AMD64|amd64)$")

if(CMAKE_CXX_COMPILER_ID STREQUAL MSVC)
  message(FATAL_ERROR "Microsoft's compiler has not been shown to give the same bits as the others. "
                      "Add \"C++ Clang tools for Windows\" in the Visual Studio Installer, and "
                      "build with -TClangCL, or with CXX=clang-cl for Ninja.")
elseif(MSVC)
  set(GNU_FLAG /clang:)  # clang-cl takes GCC's flags after this prefix.
  target_compile_options(kernels PUBLIC /W3)
else()
  target_compile_options(kernels PUBLIC -Wall -Wextra)
endif()

# Same bits: the compiler may not fuse or reorder float operations. This flag goes before the
# user's, so that one which asks for fusing is refused, and not silently ignored.
string(PREPEND CMAKE_CXX_FLAGS "${GNU_FLAG}-ffp-contract=off ")
target_compile_options(kernels PUBLIC ${GNU_FLAG}-fno-math-errno ${GNU_FLAG}-fno-strict-aliasing)
include(cmake/floats.cmake)
check_floats()

# Kernels are written in the order that they should run. GCC would gather the prefetches that they
# spread out, and regroup their sums until it ran out of registers.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(kernels PRIVATE -fno-schedule-insns -fno-schedule-insns2
                                         -fno-tree-reassoc -fno-tree-ter)
endif()

# Only a tier's own file is compiled for its instructions; the rest runs on any processor.
include(cmake/tiers.cmake)
function(add_tier name flags)
  if(WANTED_TIERS AND NOT name IN_LIST WANTED_TIERS)
    leave_out_tier(${name})
    return()
  endif()
  list(TRANSFORM flags PREPEND "${GNU_FLAG}")
  target_sources(kernels PRIVATE ${NATIVE}/tiers/${name}.cpp)
  set_source_files_properties(${NATIVE}/tiers/${name}.cpp PROPERTIES COMPILE_OPTIONS "${flags}")
endfunction()

if(PROCESSOR MATCHES "${X86}")
  target_compile_definitions(kernels PRIVATE RLX_X86)
  add_tier(avx2 "-mavx2;-mfma;-mf16c")
  set(AVX512 "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c")
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(${GNU_FLAG}-mavxvnni HAS_AVX_VNNI)
  if(VNNI_AS_AVX512)  # for tests: the same 256-bit instructions, in the encoding that servers have
    target_compile_definitions(kernels PRIVATE RLX_VNNI_AS_AVX512)
    add_tier(avx2_vnni "${AVX512};-mavx512vnni")
  elseif(HAS_AVX_VNNI)
    target_compile_definitions(kernels PRIVATE RLX_AVX_VNNI)
    add_tier(avx2_vnni "-mavx2;-mfma;-mf16c;-mavxvnni")
  endif()
  add_tier(avx512 "${AVX512};-mavx512vnni")
  add_tier(avx512_bw "${AVX512}")
  add_tier(avx512_vbmi "${AVX512};-mavx512vnni;-mavx512vbmi")
elseif(PROCESSOR MATCHES "^(aarch64|arm64)$" AND NOT MSVC)
  target_compile_definitions(kernels PRIVATE RLX_NEON)
  add_tier(neon "-march=armv8.2-a+dotprod")
  add_tier(neon_i8mm "-march=armv8.2-a+dotprod+i8mm")
endif()

# After the tiers, so that the slowest files start first.
target_sources(kernels PRIVATE ${NATIVE}/tiers/portable.cpp ${NATIVE}/detect.cpp ${NATIVE}/pool.cpp)
# Most of their time goes to the same headers, so these compile as one file.
set(OPERATIONS attention delta_net experts history matmul program rowwise sparse streams)
list(TRANSFORM OPERATIONS REPLACE ".+" "${NATIVE}/\\0.cpp")
target_sources(kernels PRIVATE ${OPERATIONS})
set_source_files_properties(${OPERATIONS} PROPERTIES UNITY_GROUP operations)
set_target_properties(kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${NATIVE}/module.cpp)
  target_link_libraries(_core PRIVATE kernels)
  get_target_property(libraries _core LINK_LIBRARIES)
  list(FILTER libraries INCLUDE REGEX "^nanobind")
  set_target_properties(${libraries} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  install(TARGETS _core LIBRARY DESTINATION ${NATIVE})
else()  # The kernels without Python, which a cross compiler can build.
  add_executable(digest tests/native/digest.cpp)
  target_link_libraries(digest PRIVATE kernels)
endif()
