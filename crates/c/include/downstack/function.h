/* Write a pushdown function in C, and build it with
 *
 *   clang -target bpf -O2 -g -c function.c
 *
 * This header needs no other, and the function links with nothing. It is called once at the start
 * of a request and again after each action. It may have no writable globals, and call no helper
 * but bpf_loop. docs/functions.md has a tutorial. */

#ifndef DOWNSTACK_FUNCTION_H
#define DOWNSTACK_FUNCTION_H

typedef __UINT8_TYPE__ ds_u8;
typedef __UINT16_TYPE__ ds_u16;
typedef __UINT32_TYPE__ ds_u32;
typedef __UINT64_TYPE__ ds_u64;

#define DS_INLINE static inline __attribute__((always_inline, unused))

enum { DS_SCRATCH_BYTES = 64 << 10, DS_INPUT_BYTES = 256 << 10, DS_DECODED_BYTES = 256 << 10 };
enum { DS_READS_MAX = 8 };
enum ds_action_kind { DS_READ = 1, DS_DECODE, DS_CHECKSUM, DS_DONE, DS_FAIL };
enum ds_region { DS_SCRATCH, DS_INPUT, DS_DECODED };
enum ds_codec { DS_SNAPPY = 1, DS_LZ4, DS_ZSTD };
enum ds_checksum_kind { DS_CRC32C = 1, DS_XXH32, DS_XXH64, DS_XXH3 };

/* A range of one of the request's files. It needs no alignment. */
struct ds_read {
    ds_u64 offset;
    ds_u32 len, file;
};

/* A range of one of the frame's regions. */
struct ds_span {
    ds_u32 region, start, len;
};

/* Version 1 of the frame. Only `action` and `scratch` may be written. */
struct ds_frame {
    /* What to do next. Set it with the functions below. */
    struct {
        ds_u32 kind, code;
        ds_u64 argument;
        struct ds_span span;
        ds_u32 scratch_len, read_count, reserved;
        struct ds_read reads[DS_READS_MAX];
    } action;
    /* The query, and then the function's own state. See ds_keep(). */
    ds_u8 scratch[DS_SCRATCH_BYTES + 8];
    /* What has just been done. A request begins as if after a read, of no bytes if it made none. */
    const struct {
        ds_u32 cause, read_count, input_len, decoded_len;
        ds_u64 checksum;
        struct ds_read reads[DS_READS_MAX];
    } info;
    /* The bytes of the last reads, back to back, then zeros. */
    const ds_u8 input[DS_INPUT_BYTES + 8];
    /* The output of the last decode since those reads, then zeros. */
    const ds_u8 decoded[DS_DECODED_BYTES + 8];
};

_Static_assert(__builtin_offsetof(struct ds_frame, scratch) == 168, "the frame's layout");
_Static_assert(__builtin_offsetof(struct ds_frame, input) == 65864, "the frame's layout");
_Static_assert(sizeof(struct ds_frame) == 590168, "the frame's layout");

/* The little-endian number of `type` at any offset of one of the frame's three arrays. The offset
 * wraps at the array's size, so a wrong one gives wrong bytes and never a fault. It can be assigned
 * to, in the scratch area. */
#define DS_AT(type, array, offset)                                       \
    (_Generic(&(array)[0], ds_u8 *: DS_CELL_(type, array, offset),       \
              const ds_u8 *: DS_CELL_(const type, array, offset))->value)
#define DS_CELL_(type, array, offset)                               \
    ((struct __attribute__((packed, may_alias)) { type value; } *) \
         &(array)[(ds_u32)(offset) & (sizeof(array) - 9)])

/* From now on the first `len` bytes of the scratch area survive a read. At first the query does. */
DS_INLINE void ds_keep(struct ds_frame *frame, ds_u32 len) { frame->action.scratch_len = len; }

/* Reads, and then calls the function again. Up to 8 calls make reads that are issued together. */
DS_INLINE void ds_read(struct ds_frame *frame, ds_u32 file, ds_u64 offset, ds_u32 len) {
    ds_u32 index = frame->action.read_count++ & (DS_READS_MAX - 1);
    frame->action.reads[index] = (struct ds_read){offset, len, file};
    frame->action.kind = DS_READ;
}

/* Beside a read: hands these bytes to the client first, which costs a round trip. */
DS_INLINE void ds_emit(struct ds_frame *frame, enum ds_region region, ds_u32 start, ds_u32 len) {
    frame->action.span = (struct ds_span){region, start, len};
}

DS_INLINE void ds_act_(struct ds_frame *frame, ds_u32 kind, ds_u32 code, ds_u64 argument) {
    frame->action.kind = kind;
    frame->action.code = code;
    frame->action.argument = argument;
}

/* Puts a checksum in info.checksum, and then calls the function again. */
DS_INLINE void ds_checksum(struct ds_frame *frame, enum ds_checksum_kind kind, struct ds_span span,
                           ds_u64 seed) {
    frame->action.span = span;
    ds_act_(frame, DS_CHECKSUM, kind, seed);
}

/* Decodes into at most `len_max` bytes of `decoded`, and then calls the function again. */
DS_INLINE void ds_decode(struct ds_frame *frame, enum ds_codec codec, struct ds_span span,
                         ds_u32 len_max) {
    frame->action.span = span;
    ds_act_(frame, DS_DECODE, codec, len_max);
}

/* Ends the chain. The client gets `code` and these bytes. */
DS_INLINE void ds_done(struct ds_frame *frame, ds_u32 code, enum ds_region region, ds_u32 start,
                       ds_u32 len) {
    ds_emit(frame, region, start, len);
    ds_act_(frame, DS_DONE, code, 0);
}

/* Ends the chain with an error that carries `code`. */
DS_INLINE void ds_fail(struct ds_frame *frame, ds_u32 code) { ds_act_(frame, DS_FAIL, code, 0); }

/* Calls `body` with 0, 1, 2 and so on, up to `times` times or until it returns 1 and not 0. The
 * sandbox takes ordinary loops too, but the kernel's verifier gives up on long ones. */
DS_INLINE void ds_repeat(ds_u32 times, long (*body)(ds_u64 index, void *context), void *context) {
    ((long (*)(ds_u32, void *, void *, ds_u64))181)(times, (void *)body, context, 0);
}

/* Makes `name`, a `void name(struct ds_frame *)`, the function of this object. All but the first
 * part is the program by which the kernel engine calls it on a batch of frames. */
#define DOWNSTACK_FUNCTION(name)                                                                   \
    __attribute__((noinline)) ds_u64 downstack_function_v1(struct ds_frame *frame) {               \
        if (!frame) return 1;                                                                      \
        name(frame);                                                                               \
        return 0;                                                                                  \
    }                                                                                              \
    __attribute__((section("maps"), used))                                                         \
    ds_u32 DOWNSTACK_FRAMES[7] = {2, 4, sizeof(struct ds_frame), 1, 1 << 10};                      \
    static long ds_each_frame_(ds_u64 index, void *context) {                                      \
        const ds_u64 *arguments = context;                                                         \
        ds_u32 key = (ds_u32)(arguments[0] + index);                                               \
        if (arguments[1] >> (index & 63) & 1)                                                      \
            downstack_function_v1(((struct ds_frame *(*)(void *, void *))1)(DOWNSTACK_FRAMES, &key)); \
        return 0;                                                                                  \
    }                                                                                              \
    __attribute__((section("raw_tp"), used)) int downstack_batch_v1(const ds_u64 *context) {       \
        ds_u64 arguments[2] = {context[0], context[1]};                                            \
        ds_repeat(32, ds_each_frame_, arguments);                                                  \
        return 0;                                                                                  \
    }

#endif
