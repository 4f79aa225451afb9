cmake_minimum_required(VERSION 3.18)
project(paddlewheel LANGUAGES CXX)
install(FILES main.py DESTINATION paddlewheel)
