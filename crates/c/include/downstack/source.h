/* How the two RocksDB headers lend libdownstack the application's own RocksDB. An application calls
 * none of this itself. */

#ifndef DOWNSTACK_SOURCE_H
#define DOWNSTACK_SOURCE_H

#include <downstack.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Without the last two callbacks nothing is known of a merge operator, so nothing is pushed down. */
typedef struct downstack_source_v2 {
    downstack_source_v1_t v1;
    /* Adds the error of a Merge whose write options have both `sync` and `disableWAL`. RocksDB always
     * refuses that, and its reason shows what kind of handle this is. */
    void (*try_merge)(void *context, downstack_results_t *results);
    /* For a read-only handle: adds as a value each key that may have a merge operand in a memtable,
     * or an error if they cannot be listed. */
    void (*list_unflushed)(void *context, downstack_results_t *results);
} downstack_source_v2_t;

/* As downstack_family_create_v1(). It also fails if a callback is NULL. */
downstack_family_t *downstack_family_create_v2(const downstack_reader_t *reader, const char *name,
                                               size_t name_len, const char *identity,
                                               size_t identity_len,
                                               const downstack_source_v2_t *source);

#ifdef __cplusplus
}
#endif

#endif
