cmake_minimum_required(VERSION 4.4)
project(ledger LANGUAGES CXX)

find_package(lfmtool REQUIRED)
add_executable(ledger ledger.cpp)
target_link_libraries(ledger PRIVATE lfmtool::lfmtool)
