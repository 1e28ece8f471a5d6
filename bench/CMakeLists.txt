add_executable(host_cost host_cost.cpp)
target_link_libraries(host_cost PRIVATE kjit_objects)
