/* Preloaded, it answers the xe and i915 drivers' query for memory regions with the content of the file that is asked.
 * The structures are declared here as in xe_drm.h and i915_drm.h, which older systems lack.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/ioctl.h>
#include <stdint.h>
#include <unistd.h>

struct xe_query { uint64_t extensions; uint32_t query, size; uint64_t data, reserved[2]; };
struct i915_item { uint64_t query; int32_t length; uint32_t flags; uint64_t data; };
struct i915_query { uint32_t count, flags; uint64_t items; };

/* The answer's size. An empty file is a driver that has failed, and one byte is one that lacks the query. */
static int answer(int descriptor, uint32_t room, uint64_t data) {
    int size = lseek(descriptor, 0, SEEK_END);
    if (!size) return -ECANCELED;
    if (size == 1 || (room && room != size)) return -EINVAL;
    return room ? pread(descriptor, (void *)data, size, 0) : size;
}

int ioctl(int descriptor, unsigned long request, void *argument) {
    if (request == _IOWR('d', 0x40, struct xe_query)) {
        struct xe_query *query = argument;
        int size = query->query == 1 ? answer(descriptor, query->size, query->data) : -EINVAL;
        return size < 0 ? (errno = -size, -1) : (query->size = size, 0);
    }
    if (request == _IOWR('d', 0x40 + 0x39, struct i915_query)) {
        struct i915_item *item = (void *)((struct i915_query *)argument)->items;
        item->length = item->query == 4 ? answer(descriptor, item->length, item->data) : -EINVAL;
        return 0;
    }
    return ((int (*)(int, unsigned long, void *))dlsym(RTLD_NEXT, "ioctl"))(descriptor, request, argument);
}
