// A preloaded library that does nothing, to compare libmedusa.so with.
int medusa_bench_nothing;
