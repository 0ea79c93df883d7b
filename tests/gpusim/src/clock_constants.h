// The clock's constants. Only a measurement from a GPU may change one: see CLOCK.md.
#pragma once

// GPUSIM_SMS takes its share of the bandwidths and of L2.
struct Card {
  int arch, sms;
  double hertz, dram_bytes_per_second, l2_bytes_per_second;
  double l2_bytes;  // half of it, since each of its two partitions keeps its own copy
  double fma, mma;  // cycles of one scheduler's pipe, for an fp32 instruction and for m16n8k16
};
constexpr Card kCards[] = {
    {90, 132, 1.6e9, 3.0e12, 6.5e12, 25 << 20, 1, 6},   // H100 SXM. Its clock under load and L2's rate are fitted
    {80, 108, 1.41e9, 1.8e12, 4.0e12, 20 << 20, 2, 8},  // A100 SXM, 80 GB. Never compared with a real one
};
// Fitted, like those two, to packattn's times on an H100 for `instruct` and `web`.
constexpr double kWindow = 16;  // ptxas hides a wait this long, by moving other instructions into it
constexpr double kLoaded = 2;   // memory's latency under load, over the published one of an idle card
// Round figures for what microbenchmarks report.
constexpr double kAluLatency = 4, kSpecialLatency = 16, kMmaLatency = 24, kWgmmaLatency = 64, kSharedLatency = 24;
constexpr double kBranchLatency = 8, kBarrierLatency = 24, kTmaLatency = 170;
constexpr double kL2Latency = 260 * kLoaded, kDramLatency = 300 * kLoaded;  // a miss pays both
constexpr double kPortBytes = 64;                                           // a cycle, between a multiprocessor and L2
// Guessed.
constexpr double kBlockStart = 1000;  // from a block's exit to the first instruction of the next
constexpr double kLaunchSeconds = 3e-6;
constexpr double kSleep = 2000;  // a sleeping warp looks again after this long
