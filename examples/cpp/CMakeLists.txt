# A project of its own, which uses an installed Rapt.
cmake_minimum_required(VERSION 3.22)
project(running_mean LANGUAGES CXX)

find_package(rapt 0.2 REQUIRED)

add_executable(running_mean running_mean.cpp)
target_link_libraries(running_mean PRIVATE rapt::rapt)
