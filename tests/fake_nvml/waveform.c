/* A GPU's true power at any moment, and its exact integral. */
#include "state.h"

static const Step *step_at(const Play *play, int64_t phase_us) {
    const Step *steps = state->steps + play->first_step;
    int64_t low = 0, high = play->step_count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (steps[middle].at_us <= phase_us) low = middle;
        else high = middle;
    }
    return steps + low;
}

double watts_at(const Table *gpu, int64_t us) {
    const Play *play = gpu->plays + gpu->play_count - 1;
    while (play > gpu->plays && play->start_us > us) play--;
    return step_at(play, (us - play->start_us) % play->period_us)->watts;
}

double joules_until(const Table *gpu, int64_t us) {
    double joules = 0;
    for (int64_t i = gpu->play_count; i-- > 0;) {
        const Play *play = gpu->plays + i;
        if (play->start_us > us) continue;
        int64_t elapsed_us = us - play->start_us, phase_us = elapsed_us % play->period_us;
        const Step *step = step_at(play, phase_us);
        joules += elapsed_us / play->period_us * play->joules_per_period;
        joules += step->joules_before + step->watts * (phase_us - step->at_us) / 1e6;
        us = play->start_us;
    }
    return joules;
}
