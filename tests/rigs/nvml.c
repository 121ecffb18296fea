/* A stand-in for libnvidia-ml.so.1, and for the little of libcuda.so.1 that gives limits.
 *
 * nvml.py writes $NVML_RIG/state and then raises the counter in $NVML_RIG/generation. The counter is mapped, so a call
 * costs no system call. With -DOLD_DRIVER, the newer functions are left out. With -DWIDE_RECORDS, it is driver
 * 535.54, whose process records have one more field.
 */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <nvml.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define MOST_DEVICES 256
#define MOST_PROCESSES 8192
#define MOST_EVENTS 1024
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* In the order of NUMBERS in nvml.py. A reading of -1 is not supported. */
enum {
    PARENT, ERROR, MEMORY_ERROR, MIG, BUS, MAJOR, MINOR, TOTAL, FREE, RESERVED, COMPUTE_MODE, UTILIZATION,
    MEMORY_UTILIZATION, TEMPERATURE, POWER, POWER_LIMIT, ENERGY, CLOCK, MEMORY_CLOCK, THROTTLE, ECC_CORRECTED,
    ECC_UNCORRECTED, RECOVERY_ACTION, REMAP_FAILED, GPU_INSTANCE,
    SENSOR_ERROR, REMAP_PENDING, REMAPPED_CORRECTABLE, REMAPPED_UNCORRECTABLE, RETIREMENT_PENDING, SRAM_EXCEEDED,
    FABRIC_STATE, FABRIC_STATUS, FABRIC_MASK, MEMORY_TEMPERATURE, ENCODER, DECODER, PCIE_WIDTH, PCIE_REPLAYS,
    PCIE_KIB, NVLINKS, NVLINKS_DOWN, NVLINK_ERRORS, NVLINK_KIB, GPM, NUMA_NODE, PROCESS_UTILIZATION,
    FABRIC_SUMMARY, NUMBERS
};

typedef unsigned long long u64;
#ifdef WIDE_RECORDS
#define VERSION "535.54.03"
#define RECORD_BYTES (sizeof(nvmlProcessInfo_t) + 8)
#else
#define VERSION "570.86.15"
#define RECORD_BYTES sizeof(nvmlProcessInfo_t)
#endif

struct nvmlDevice_st {
    long long number[NUMBERS];
    char uuid[96], name[96];
    unsigned first_process, process_count;
    int watched;
};

static struct nvmlDevice_st devices[MOST_DEVICES];
static struct { unsigned pid; int graphics; u64 bytes; } processes[MOST_PROCESSES];
static struct { unsigned device, xid; } events[MOST_EVENTS];
static unsigned device_count, card_count, event_count, events_taken;
static int hang, crash, init_error, init_delay_ms, drift, cuda_error, initialised;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static const char *in_rig(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_RIG"), name);
    return path;
}

static void read_hex(FILE *file, char *text) {
    char hex[200] = "";
    size_t length = 0;
    if (fscanf(file, " x%190[0-9a-f]", hex) != 1) hex[0] = 0;
    for (; hex[2 * length]; length++) sscanf(hex + 2 * length, "%2hhx", text + length);
    text[length] = 0;
}

static void refresh(void) {
    static volatile u64 *generation;
    static u64 loaded;
    if (!generation) {
        int descriptor = open(in_rig("generation"), O_RDONLY);
        generation = mmap(NULL, sizeof *generation, PROT_READ, MAP_SHARED, descriptor, 0);
        if (generation == MAP_FAILED) abort();
        close(descriptor);
    }
    if (*generation == loaded) return;
    loaded = *generation;
    FILE *file = fopen(in_rig("state"), "r");
    if (!file || fscanf(file, "%d %d %d %d %d %d %u %u %u", &hang, &crash, &init_error, &init_delay_ms, &drift,
                        &cuda_error, &card_count, &device_count, &event_count) != 9) abort();
    if (device_count > COUNT(devices)) abort();
    unsigned taken = 0;
    for (nvmlDevice_t device = devices; device < devices + device_count; device++) {
        read_hex(file, device->uuid);
        read_hex(file, device->name);
        for (int field = 0; field < NUMBERS; field++)
            if (fscanf(file, "%lld", &device->number[field]) != 1) abort();
        if (fscanf(file, "%u", &device->process_count) != 1) abort();
        for (device->first_process = taken; taken < device->first_process + device->process_count; taken++)
            if (taken >= COUNT(processes) ||
                fscanf(file, "%u %d %llu", &processes[taken].pid, &processes[taken].graphics,
                       &processes[taken].bytes) != 3) abort();
    }
    for (unsigned event = 0; event < event_count; event++)
        if (event >= COUNT(events) || fscanf(file, "%u %u", &events[event].device, &events[event].xid) != 2) abort();
    fclose(file);
}

static int enter(void) {
    pthread_mutex_lock(&lock);
    for (refresh(); hang; refresh()) usleep(20000);
    if (crash) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        raise(SIGSEGV);
    }
    return 0;
}

static void leave(int *unused) { pthread_mutex_unlock(&lock); }

#define ENTER int held __attribute__((cleanup(leave), unused)) = enter()
#define DRIVER ENTER; if (!initialised) return NVML_ERROR_UNINITIALIZED; if (init_error) return init_error
#define DEVICE \
    DRIVER; \
    if (device < devices || device >= devices + device_count) return NVML_ERROR_INVALID_ARGUMENT; \
    if (device->number[ERROR]) return device->number[ERROR]
/* As on real cards, only the parent of a slice has sensors. */
#define CARD DEVICE; if (device->number[PARENT] >= 0) return NVML_ERROR_NOT_SUPPORTED
#define SENSOR CARD; if (device->number[SENSOR_ERROR]) return device->number[SENSOR_ERROR]
#define GIVE(field, out) \
    if (device->number[field] == -1) return NVML_ERROR_NOT_SUPPORTED; \
    *(out) = device->number[field]

static nvmlReturn_t give_text(const char *text, char *out, unsigned length) {
    return snprintf(out, length, "%s", text) < (int)length ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

/* With `drift`, no two polls read the same, as on a card at work. */
static u64 wobble(unsigned span) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    u64 milliseconds = now.tv_sec * 1000ULL + now.tv_nsec / 1000000;
    return !drift ? 0 : span ? milliseconds / 7 % span : milliseconds;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    ENTER;
    usleep(init_delay_ms * 1000);
    if (init_error) return init_error;
    if (!initialised++) events_taken = event_count;
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlShutdown(void) { return initialised ? (initialised--, NVML_SUCCESS) : NVML_ERROR_UNINITIALIZED; }
const char *nvmlErrorString(nvmlReturn_t result) { return "Stand-in Error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned length) { DRIVER; return give_text(VERSION, out, length); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out) { DRIVER; *out = 12080; return 0; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *out) { DRIVER; *out = card_count; return 0; }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    DRIVER;
    if (index >= card_count) return NVML_ERROR_INVALID_ARGUMENT;
    *out = devices + index;
    return devices[index].number[ERROR];
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *out) {
    DRIVER;
    for (*out = devices; *out < devices + device_count; ++*out)
        if (!strcmp((*out)->uuid, uuid)) return (*out)->number[ERROR];
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *out) { CARD; *out = device - devices; return 0; }
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *out, unsigned length) { DEVICE; return give_text(device->uuid, out, length); }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *out, unsigned length) { DEVICE; return give_text(device->name, out, length); }

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *out) {
    CARD;
    memset(out, 0, sizeof *out);
    GIVE(BUS, &out->bus);
    snprintf(out->busId, sizeof out->busId, "00000000:%02X:00.0", out->bus);
    return 0;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    CARD; GIVE(MAJOR, major); GIVE(MINOR, minor); return 0;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *out) {
    DEVICE;
    if (device->number[MIG]) return NVML_ERROR_NO_PERMISSION;
    out->total = device->number[TOTAL];
    out->free = device->number[FREE];
    out->used = out->total - out->free;
    return device->number[MEMORY_ERROR];
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *out) { DEVICE; GIVE(COMPUTE_MODE, out); return 0; }
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *out) { SENSOR; GIVE(POWER, out); *out += wobble(9973); return 0; }
nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *out) { CARD; GIVE(POWER_LIMIT, out); return 0; }
nvmlReturn_t nvmlDeviceGetPowerManagementLimit(nvmlDevice_t device, unsigned *out) { CARD; GIVE(POWER_LIMIT, out); return 0; }
nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, u64 *out) { CARD; GIVE(ENERGY, out); *out += wobble(0); return 0; }
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, u64 *out) { CARD; GIVE(THROTTLE, out); return 0; }

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *out) {
    SENSOR; GIVE(TEMPERATURE, out); *out += wobble(5); return 0;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *out) {
    SENSOR;
    if (device->number[MIG]) return NVML_ERROR_NOT_SUPPORTED;
    GIVE(UTILIZATION, &out->gpu);
    GIVE(MEMORY_UTILIZATION, &out->memory);
    out->gpu += out->gpu < 90 ? wobble(11) : 0;
    return 0;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *out) {
    SENSOR; GIVE(type == NVML_CLOCK_MEM ? MEMORY_CLOCK : CLOCK, out); return 0;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t since, u64 *out) {
    CARD; GIVE(type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? ECC_CORRECTED : ECC_UNCORRECTED, out); return 0;
}

static nvmlReturn_t list_processes(nvmlDevice_t device, int graphics, unsigned *count, nvmlProcessInfo_t *out) {
    DEVICE;
    unsigned room = *count;
    *count = 0;
    for (unsigned at = device->first_process; at < device->first_process + device->process_count; at++)
        if (processes[at].graphics == graphics && (*count)++ < room)
            *(nvmlProcessInfo_t *)((char *)out + (*count - 1) * RECORD_BYTES) =
                (nvmlProcessInfo_t){processes[at].pid, processes[at].bytes, ~0u, ~0u};
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

#define PROCESS_LIST(kind, version, graphics) \
    nvmlReturn_t nvmlDeviceGet##kind##RunningProcesses_##version(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { \
        return list_processes(device, graphics, count, out); \
    }

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    CARD; *current = *pending = device->number[MIG]; return 0;
}
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *out) { CARD; *out = 7; return 0; }
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *out) { DEVICE; GIVE(GPU_INSTANCE, out); return 0; }
nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *out) { DEVICE; *out = device->number[PARENT] >= 0; return 0; }

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *out) {
    CARD;
    for (*out = devices + card_count; *out < devices + device_count; ++*out)
        if ((*out)->number[PARENT] == device - devices && !index--) return 0;
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) { DRIVER; *out = (nvmlEventSet_t)events; return 0; }
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, u64 types, nvmlEventSet_t set) {
    CARD; device->watched = (types & nvmlEventTypeXidCriticalError) != 0; return 0;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned milliseconds) {
    DRIVER;
    while (events_taken < event_count) {
        unsigned at = events_taken++;
        *out = (nvmlEventData_t){devices + events[at].device, nvmlEventTypeXidCriticalError, events[at].xid, ~0u, ~0u};
        if (out->device->watched) return 0;
    }
    return NVML_ERROR_TIMEOUT;
}

/* gpuprobe does not ask for this, but other exporters do. */
nvmlReturn_t nvmlDeviceGetFanSpeed(nvmlDevice_t device, unsigned *out) { CARD; *out = 30; return 0; }

nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t device, nvmlPcieUtilCounter_t way, unsigned *out) { CARD; GIVE(PCIE_KIB, out); return 0; }
nvmlReturn_t nvmlDeviceGetEncoderUtilization(nvmlDevice_t device, unsigned *out, unsigned *period) { CARD; GIVE(ENCODER, out); *period = 167000; return 0; }
nvmlReturn_t nvmlDeviceGetDecoderUtilization(nvmlDevice_t device, unsigned *out, unsigned *period) { CARD; GIVE(DECODER, out); *period = 167000; return 0; }
nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned *out) { CARD; GIVE(PCIE_WIDTH, out); return 0; }
nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned *out) { CARD; *out = 16; return 0; }
nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t device, unsigned *out) { CARD; *out = 4; return 0; }
nvmlReturn_t nvmlDeviceGetPcieReplayCounter(nvmlDevice_t device, unsigned *out) { CARD; GIVE(PCIE_REPLAYS, out); return 0; }
nvmlReturn_t nvmlDeviceGetRetiredPagesPendingStatus(nvmlDevice_t device, nvmlEnableState_t *out) { CARD; GIVE(RETIREMENT_PENDING, out); return 0; }
nvmlReturn_t nvmlDeviceGetNumaNodeId(nvmlDevice_t device, unsigned *out) { CARD; GIVE(NUMA_NODE, out); return 0; }

nvmlReturn_t nvmlDeviceGetGridLicensableFeatures_v4(nvmlDevice_t device, nvmlGridLicensableFeatures_t *out) {
    CARD; out->isGridLicenseSupported = out->licensableFeaturesCount = 0; return 0;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *out) {
    CARD;
    *out = link >= device->number[NVLINKS_DOWN];
    return link < device->number[NVLINKS] ? 0 : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *out, unsigned *count, u64 since) {
    CARD;
    unsigned busy;
    GIVE(PROCESS_UTILIZATION, &busy);
    if (!busy || !device->process_count) return NVML_ERROR_NOT_FOUND;
    *count = 1;
    if (!out) return NVML_ERROR_INSUFFICIENT_SIZE;
    *out = (nvmlProcessUtilizationSample_t){processes[device->first_process].pid, since + 1, busy};
    return 0;
}

PROCESS_LIST(Compute, v2, 0)
PROCESS_LIST(Graphics, v2, 1)

#ifndef OLD_DRIVER
PROCESS_LIST(Compute, v3, 0)
PROCESS_LIST(Graphics, v3, 1)
PROCESS_LIST(MPSCompute, v3, 2)

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *out) {
    DEVICE;
    if (out->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (device->number[MIG]) return NVML_ERROR_NO_PERMISSION;
    out->total = device->number[TOTAL];
    out->free = device->number[FREE];
    out->reserved = device->number[RESERVED];
    out->used = out->total - out->free - out->reserved;
    return device->number[MEMORY_ERROR];
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, u64 *out) { CARD; GIVE(THROTTLE, out); return 0; }

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    CARD;
    if (device->number[MIG]) return NVML_ERROR_NOT_SUPPORTED;
    GIVE(REMAPPED_CORRECTABLE, corrected); GIVE(REMAPPED_UNCORRECTABLE, uncorrected);
    GIVE(REMAP_PENDING, pending); GIVE(REMAP_FAILED, failed);
    return 0;
}

static long long field_value(long long *number, unsigned field, unsigned scope) {
    switch (field) {
    case NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: return number[RECOVERY_ACTION];
    case NVML_FI_DEV_MEMORY_TEMP: return number[MEMORY_TEMPERATURE];
    case NVML_FI_DEV_REMAPPED_COR: return number[REMAPPED_CORRECTABLE];
    case NVML_FI_DEV_REMAPPED_UNC: return number[REMAPPED_UNCORRECTABLE];
    case NVML_FI_DEV_REMAPPED_PENDING: return number[REMAP_PENDING];
    case NVML_FI_DEV_REMAPPED_FAILURE: return number[REMAP_FAILED];
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX:
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX: return number[NVLINKS] && scope == ~0u ? number[NVLINK_KIB] + wobble(0) : -1;
    case NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY:
    case NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY:
    case NVML_FI_DEV_NVLINK_ERROR_DL_CRC: return scope < number[NVLINKS] ? number[NVLINK_ERRORS] : -1;
    default: return -1;
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *out) {
    CARD;
    for (; count-- > 0; out++) {
        out->value.ullVal = field_value(device->number, out->fieldId, out->scopeId);
        out->nvmlReturn = out->value.sllVal == -1 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        out->valueType = out->value.ullVal >> 32 ? NVML_VALUE_TYPE_UNSIGNED_LONG_LONG : NVML_VALUE_TYPE_UNSIGNED_INT;
    }
    return 0;
}

/* As driver 570 does, it knows the structure's second version and not its third. */
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *out) {
    CARD;
    if (out->version == nvmlGpuFabricInfo_v3 && device->number[FABRIC_SUMMARY] != -1)
        ((nvmlGpuFabricInfo_v3_t *)out)->healthSummary = device->number[FABRIC_SUMMARY];
    else if (out->version != nvmlGpuFabricInfo_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    GIVE(FABRIC_STATE, &out->state); GIVE(FABRIC_STATUS, &out->status); GIVE(FABRIC_MASK, &out->healthMask);
    return 0;
}

nvmlReturn_t nvmlDeviceGetSramEccErrorStatus(nvmlDevice_t device, nvmlEccSramErrorStatus_t *out) {
    CARD;
    if (out->version != nvmlEccSramErrorStatus_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    GIVE(SRAM_EXCEEDED, &out->bThresholdExceeded);
    return 0;
}

struct nvmlGpmSample_st { long long activity; struct timespec time; };

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *out) { CARD; out->isSupportedDevice = device->number[GPM] != -1; return 0; }
nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *out) { *out = calloc(1, sizeof **out); return 0; }
nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) { free(sample); return 0; }

static nvmlReturn_t take_sample(nvmlDevice_t device, nvmlGpmSample_t out) {
    GIVE(GPM, &out->activity);
    out->activity += wobble(7);
    return clock_gettime(CLOCK_MONOTONIC, &out->time);
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t out) { CARD; return take_sample(device, out); }

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned instance, nvmlGpmSample_t out) {
    CARD;
    for (nvmlDevice_t slice = devices + card_count; slice < devices + device_count; slice++)
        if (slice->number[PARENT] == device - devices && slice->number[GPU_INSTANCE] == instance) return take_sample(slice, out);
    return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *query) {
    struct timespec first = query->sample1->time, second = query->sample2->time;
    double seconds = second.tv_sec - first.tv_sec + (second.tv_nsec - first.tv_nsec) / 1e9;
    if (query->version != NVML_GPM_METRICS_GET_VERSION || !first.tv_sec || seconds <= 0.1) return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *metric = query->metrics; metric < query->metrics + query->numMetrics; metric++) {
        metric->value = (double)query->sample2->activity / metric->metricId;
        metric->nvmlReturn = NVML_SUCCESS;
    }
    return 0;
}
#endif

/* libcuda numbers the cards backwards here, since its order need not be NVML's. */
int cuInit(unsigned flags) {
    ENTER;
    if (cuda_error < 0) raise(-cuda_error);
    return init_error || getenv("CUDA_VISIBLE_DEVICES") ? 100 : cuda_error;
}
int cuDeviceGetCount(int *out) { *out = card_count; return 0; }
int cuDeviceGet(int *out, int ordinal) { *out = card_count - 1 - ordinal; return 0; }
int cuDeviceTotalMem_v2(size_t *out, int card) { *out = devices[card].number[TOTAL] - devices[card].number[RESERVED]; return 0; }

int cuDeviceGetUuid_v2(unsigned char *out, int card) {
    const char *digit = devices[card].uuid + strlen("GPU-");
    for (int at = 0; at < 16; at++, digit += 2) {
        digit += *digit == '-';
        sscanf(digit, "%2hhx", out + at);
    }
    return 0;
}

int cuDeviceGetAttribute(int *out, int attribute, int card) {
    static const int values[] = {[1] = 1024, [2] = 1024, [3] = 1024, [4] = 64, [8] = 49152};
    return attribute < (int)COUNT(values) && (*out = values[attribute]) ? 0 : 1;
}
