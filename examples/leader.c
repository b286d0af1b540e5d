#include <pilotage/core.h>

/* Every core answers with its own number. */
PT_HANDLER(everyone) { pt_result(core, core->me); }

/* Only the core whose rank is the first argument answers. */
PT_HANDLER(only_one) {
    if (core->rank == core->args[0]) pt_result(core, core->me);
}

/* Each core squares its share of the first buffer. */
PT_HANDLER(square) {
    PT_GLOBAL float *x = PT_BUFFER(core, 0, float);
    PT_FOR(i, core, PT_LENGTH(core, 0, float)) x[i] *= x[i];
}
