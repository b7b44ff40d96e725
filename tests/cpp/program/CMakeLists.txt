set(programs ${PROJECT_SOURCE_DIR}/programs)
rapt_add_test(reference_test reference_test.cpp ${programs}/batch.cpp ${programs}/reference.cpp)
target_include_directories(reference_test PRIVATE ${programs})

# These run on the GPU if there is one.
set(shape --batch-size 3 --heads 4 --seq-length 200 --iterations 1)
foreach(mode fixed variable backward)
  add_test(NAME Program.${mode} COMMAND rapt-attention ${mode} ${shape})
  add_test(NAME Program.${mode}_uneven COMMAND rapt-attention ${mode} ${shape} --dtype bfloat16
    --kv-heads 2 --head_size=40 --head_size_v=72 --seq_length_kv=333 --causal=false)
endforeach()
add_test(NAME Program.float32_on_cpu
  COMMAND rapt-attention backward ${shape} --seq-length-kv 77 --dtype float32 --device cpu)

add_test(NAME Program.bad_shape COMMAND rapt-attention fixed ${shape} --kv-heads 3)
set_tests_properties(Program.bad_shape PROPERTIES PASS_REGULAR_EXPRESSION "error: .*heads")

find_package(Python REQUIRED COMPONENTS Interpreter)
set(check ${Python_EXECUTABLE} ${programs}/check_gradients.py)
set(backward $<TARGET_FILE:rapt-attention> backward ${shape} --kv-heads 2 --head-size 128)
add_test(NAME Program.gradients_match_pytorch COMMAND ${check} ${backward})
add_test(NAME Program.zero_gradients_match_pytorch COMMAND ${check} ${backward} --seq-length-kv 1)

set(spoil ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/spoil_gradient.py)
add_test(NAME Program.wrong_gradient_fails
  COMMAND sh -c "\"$@\"; echo status $?" sh ${check} ${spoil} ${backward})
set_tests_properties(Program.wrong_gradient_fails PROPERTIES
  PASS_REGULAR_EXPRESSION "dq is right.*dk is WRONG.*dv is right.*status 1")
