#include "sizes.h"

// Sizes are kept below this limit, so that the sum of two cannot overflow.
#define LARGEST ((int64_t)1 << 61)

static int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

// The largest divisor of `number` that is at most `limit`.
static int64_t largest_divisor(int64_t number, int64_t limit) {
    int64_t divisor = min(number, limit);
    while (divisor > 1 && number % divisor) divisor--;
    return max(divisor, 1);
}

bool derive_sizes(const Template *template, int64_t *words) {
    const SizeOperation *end = template->operations + template->operation_count;
    for (const SizeOperation *op = template->operations; op < end; op++) {
        const int64_t a = words[op->left], b = words[op->right];
        if (a < -LARGEST || a > LARGEST || b < -LARGEST || b > LARGEST) return false;
        int64_t result = 0;
        switch ((SizeOperator)op->operator) {
            case PLUS: result = a + b; break;
            case MINUS: result = a - b; break;
            case TIMES:
                if (fabs((double)a * (double)b) > (double)LARGEST) return false;
                result = a * b;
                break;
            case FLOOR_DIVIDE:
                if (!b) return false;
                result = floor_divide(a, b);
                break;
            case MAXIMUM: result = max(a, b); break;
            case EQUAL: result = a == b; break;
            case LESS: result = a < b; break;
            case LARGEST_DIVISOR: result = largest_divisor(a, b); break;
            case REQUIRE:
                if (a != b) return false;
                break;
        }
        words[op->result] = result;
    }
    return true;
}
