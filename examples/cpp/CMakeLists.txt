# CMAKE_PREFIX_PATH names the folder of libtorch, or of Python's torch package.
cmake_minimum_required(VERSION 3.18)
project(measure CXX)

# find_package(Torch) would demand the CUDA toolkit, which running a package does not need.
find_path(TORCH_HEADERS ATen/ATen.h REQUIRED)
find_library(TORCH torch REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(C10 c10 REQUIRED)

add_executable(measure measure.cpp)
target_compile_features(measure PRIVATE cxx_std_20)
target_include_directories(measure SYSTEM PRIVATE ${TORCH_HEADERS})
# Libtorch loads the CUDA back end, so it must stay although we call none of its functions.
target_link_libraries(measure PRIVATE -Wl,--no-as-needed ${TORCH} ${TORCH_CPU} ${C10})
