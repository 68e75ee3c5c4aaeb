# Queues, pinning, hints and conversion. every_space.c joins the suite that every space must pass.

target_sources(test-every-space PRIVATE every_space.c)
stowage_add_check(queue LABELS asan threads SOURCES convert.c lazy_space.c shared_queue.c space_operations.c
    stream_order.c LIBRARIES m)
