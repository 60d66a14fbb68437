/* Steps one process's wall clock: a test may not set the machine's. */
#include <fcntl.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME) {
        int64_t seconds = 0;
        int file = open(OFFSET_PATH, O_RDONLY);
        if (read(file, &seconds, sizeof seconds) == sizeof seconds) now->tv_sec += seconds;
        close(file);
    }
    return result;
}
