// Opens libcufile's driver in a process of its own, where a hang or an abort harms nobody. See trial.rs.
#include <dlfcn.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

struct status {
    int code, cuda;
};

enum { OPENED = 0, FIRST_CODE = 5001, LAST_CODE = 5099, UNKNOWN = 100 };

int main(int count, char **words) {
    const struct rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    void *library = count == 2 ? dlopen(words[1], RTLD_NOW) : 0;
    void *open = library ? dlsym(library, "cuFileDriverOpen") : 0;
    if (!open) _exit(UNKNOWN);
    const int code = ((struct status(*)(void))open)().code;
    // Not `exit`: the library's destructors are no part of the trial.
    _exit(code == 0 ? OPENED : code >= FIRST_CODE && code <= LAST_CODE ? code - FIRST_CODE + 1 : UNKNOWN);
}
