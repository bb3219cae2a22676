// floats.cmake reads this file's assembly. It must hold no fused instruction, and must still call
// each function below: a compiler that took the two sides for equal would have dropped the call.
extern "C" void keeps_the_order_of_sums();
extern "C" void keeps_divisions();
extern "C" void keeps_the_sign_of_zero();
extern "C" void keeps_values_that_are_not_finite();

// 16 concerns only _Float16. The x87 has 2, and rounds to float only when it stores one.
static_assert(__FLT_EVAL_METHOD__ == 0 || __FLT_EVAL_METHOD__ == 16, "floats have extra precision");

static unsigned bits(float x) { return __builtin_bit_cast(unsigned, x); }

extern "C" float product_and_sum(float a, float b, float c) { return a * b + c; }

extern "C" void compare(float x, float y) {
    if (bits((x + y) - y) != bits(x)) keeps_the_order_of_sums();
    if (bits(x / 3.0f) != bits(x * (1.0f / 3.0f))) keeps_divisions();
    if (bits(x + 0.0f) != bits(x)) keeps_the_sign_of_zero();
    if (__builtin_isnan(x)) keeps_values_that_are_not_finite();
}
