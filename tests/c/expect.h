/* What the C and C++ test programs share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

/* All of a file, read without gpusluice. */
static inline char* contents(const char* path, size_t* len) {
    FILE* file = fopen(path, "rb");
    EXPECT(file && fseek(file, 0, SEEK_END) == 0);
    *len = (size_t)ftell(file);
    char* bytes = (char*)malloc(*len + 1);
    rewind(file);
    EXPECT(fread(bytes, 1, *len, file) == *len && fclose(file) == 0);
    return bytes;
}

/* Runs the case that the program's first argument names. */
#define CASE(name) if (strcmp(words[1], #name) == 0) return name(), 0
