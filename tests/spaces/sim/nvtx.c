/* The module makes its NVTX calls one at a time, so there is no lock here. */
#include "nvtx.h"

#include <nvtx3/nvToolsExtMem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

/* A heap, a region or a time range. */
struct item {
    uintptr_t start, end;
    char *name;
    struct item *prev, *next;
};

static struct item *heaps, *regions, *ranges;

static void check_rule(bool condition, const char *rule)
{
    if (!condition) {
        fprintf(stderr, "simulated NVTX tool: %s\n", rule);
        abort();
    }
}

static struct item *find_item(struct item *list, const void *ptr, size_t size)
{
    while (list && ((uintptr_t)ptr >= list->end || (uintptr_t)ptr + size <= list->start))
        list = list->next;
    return list;
}

static struct item *add_item(struct item **list, const void *ptr, size_t size, const char *name)
{
    struct item *item = malloc(sizeof *item);
    check_rule(item, "the host is out of memory");
    *item = (struct item){.start = (uintptr_t)ptr, .end = (uintptr_t)ptr + size, .name = strdup(name)};
    DL_PREPEND(*list, item);
    return item;
}

static void remove_item(struct item **list, struct item *item)
{
    DL_DELETE(*list, item);
    free(item->name);
    free(item);
}

static struct item *get_region(nvtxMemRegionRef_t reference, uint32_t type)
{
    struct item *region = find_item(regions, reference.pointer, 1);
    check_rule(type == NVTX_MEM_REGION_REF_TYPE_POINTER && region && region->start == (uintptr_t)reference.pointer,
               "no region starts there");
    return region;
}

#define REQUIRE_VERSION(desc)                                                                        \
    check_rule((desc)->extCompatID == NVTX_EXT_COMPATID_MEM && (desc)->structSize == sizeof *(desc), \
               "a struct's version or size is wrong")

static nvtxMemHeapHandle_t register_heap(nvtxDomainHandle_t domain, const nvtxMemHeapDesc_t *desc)
{
    const nvtxMemVirtualRangeDesc_t *range = desc->typeSpecificDesc;
    REQUIRE_VERSION(desc);
    check_rule(domain && desc->usage == NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR, "not a pool");
    check_rule(!find_item(heaps, range->ptr, range->size), "heaps overlap");
    return (nvtxMemHeapHandle_t)add_item(&heaps, range->ptr, range->size, "");
}

static void unregister_heap(nvtxDomainHandle_t domain, nvtxMemHeapHandle_t handle)
{
    struct item *heap = (struct item *)handle;
    check_rule(domain && !find_item(regions, (void *)heap->start, heap->end - heap->start),
               "a heap ends with regions in it");
    remove_item(&heaps, heap);
}

static void register_regions(nvtxDomainHandle_t domain, const nvtxMemRegionsRegisterBatch_t *desc)
{
    const nvtxMemVirtualRangeDesc_t *range = desc->regionDescElements;
    const struct item *heap = (struct item *)desc->heap;
    REQUIRE_VERSION(desc);
    check_rule(domain && desc->regionCount == 1 && range->size > 0, "not one region with a size");
    check_rule((uintptr_t)range->ptr >= heap->start && (uintptr_t)range->ptr + range->size <= heap->end,
               "a region is outside its heap");
    check_rule(!find_item(regions, range->ptr, range->size), "regions overlap");
    add_item(&regions, range->ptr, range->size, "");
}

static void unregister_regions(nvtxDomainHandle_t domain, const nvtxMemRegionsUnregisterBatch_t *desc)
{
    REQUIRE_VERSION(desc);
    check_rule(domain && desc->refCount == 1, "not one region");
    remove_item(&regions, get_region(desc->refElements[0], desc->refType));
}

static void name_regions(nvtxDomainHandle_t domain, const nvtxMemRegionsNameBatch_t *desc)
{
    const nvtxMemRegionNameDesc_t *name = desc->regionElements;
    REQUIRE_VERSION(desc);
    check_rule(domain && name->nameType == NVTX_MESSAGE_TYPE_ASCII, "not a plain name");
    struct item *region = get_region(name->region, name->regionRefType);
    free(region->name);
    region->name = strdup(name->name.ascii);
}

static nvtxDomainHandle_t create_domain(const char *name)
{
    return (nvtxDomainHandle_t)name;
}

static nvtxRangeId_t start_range(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *event)
{
    check_rule(domain && event->size == sizeof *event, "an event's size is wrong");
    return (uintptr_t)add_item(&ranges, NULL, 0, event->message.ascii);
}

static void end_range(nvtxDomainHandle_t domain, nvtxRangeId_t id)
{
    check_rule(domain && id, "no such range");
    remove_item(&ranges, (struct item *)id);
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table)
{
    const NvtxExportTableCallbacks *callbacks = export_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
    *table[NVTX_CBID_CORE2_DomainRangeStartEx] = (NvtxFunctionPointer)start_range;
    *table[NVTX_CBID_CORE2_DomainRangeEnd] = (NvtxFunctionPointer)end_range;
    return 1;
}

int InitializeInjectionNvtxExtension(nvtxExtModuleInfo_t *module)
{
    intptr_t *slots = module->segments[0].functionSlots;
    check_rule(module->moduleId == NVTX_EXT_MODULEID_MEM, "not the memory extension");
    slots[NVTX3EXT_CBID_nvtxMemHeapRegister] = (intptr_t)register_heap;
    slots[NVTX3EXT_CBID_nvtxMemHeapUnregister] = (intptr_t)unregister_heap;
    slots[NVTX3EXT_CBID_nvtxMemRegionsRegister] = (intptr_t)register_regions;
    slots[NVTX3EXT_CBID_nvtxMemRegionsUnregister] = (intptr_t)unregister_regions;
    slots[NVTX3EXT_CBID_nvtxMemRegionsName] = (intptr_t)name_regions;
    return 1;
}

bool tool_is_accessible(const void *ptr)
{
    return !find_item(heaps, ptr, 1) || find_item(regions, ptr, 1);
}

const char *tool_get_region_name(const void *ptr)
{
    const struct item *region = find_item(regions, ptr, 1);
    return region ? region->name : NULL;
}

size_t tool_get_heap_count(void)
{
    size_t count = 0;
    for (const struct item *heap = heaps; heap; heap = heap->next)
        count++;
    return count;
}

size_t tool_get_open_range_count(const char *name)
{
    size_t count = 0;
    for (const struct item *range = ranges; range; range = range->next)
        count += strcmp(range->name, name) == 0;
    return count;
}
