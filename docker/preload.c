/* Adds the probe to the environment of each Python process in vLLM's container, and takes nothing away.
 *
 * A variable in a Compose file or a pod replaces the one of that name from the image, an env_file or envFrom. Only code
 * inside the container can add to it. So our files mount /etc/ld.so.preload, which has glibc load this library as a
 * process starts. It replaces no function, and does nothing in a program that is not Python. If the library is missing,
 * the program runs all the same.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PROBE_FOLDER "/opt/stallscope-probe"
#define DEFAULT_PREFIX "STALLSCOPE_DEFAULT_"

/* Null unless the process has a Python interpreter. */
extern void Py_Initialize(void) __attribute__((weak));

static void append_once(const char *variable, const char *separator, const char *item) {
    const char *list = getenv(variable);
    if (list == NULL || *list == '\0') {
        setenv(variable, item, 1);
        return;
    }
    for (const char *rest = list; *rest != '\0'; rest += strspn(rest, separator)) {
        size_t length = strcspn(rest, separator);
        if (length == strlen(item) && strncmp(rest, item, length) == 0)
            return;
        rest += length;
    }
    char *longer;
    if (asprintf(&longer, "%s%s%s", list, separator, item) >= 0) {
        setenv(variable, longer, 1);
        free(longer);
    }
}

/* STALLSCOPE_DEFAULT_X becomes STALLSCOPE_X, unless that is set. It is removed, so that no child process gets back a
 * setting that its parent left out on purpose. Returns whether it found one. */
static int apply_next_default(void) {
    for (char **entry = environ; entry != NULL && *entry != NULL; entry++) {
        const char *equals = strchr(*entry, '=');
        if (equals == NULL || strncmp(*entry, DEFAULT_PREFIX, strlen(DEFAULT_PREFIX)) != 0)
            continue;
        char source[256], setting[256];
        size_t length = equals - *entry;
        if (length >= sizeof source)
            continue;
        snprintf(source, sizeof source, "%.*s", (int)length, *entry);
        snprintf(setting, sizeof setting, "STALLSCOPE_%s", source + strlen(DEFAULT_PREFIX));
        setenv(setting, equals + 1, 0);
        return unsetenv(source) == 0;
    }
    return 0;
}

__attribute__((constructor)) static void add_the_probe(void) {
    if (Py_Initialize == NULL)
        return;
    append_once("PYTHONPATH", ":", PROBE_FOLDER);
    /* When this is set, vLLM leaves out every plugin that it does not name. */
    if (getenv("VLLM_PLUGINS") != NULL)
        append_once("VLLM_PLUGINS", ",", "stallscope");
    while (apply_next_default())
        continue;
}
