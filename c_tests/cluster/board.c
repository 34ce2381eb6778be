#include "cluster.h"

board_t *board;

uint64_t mix(uint64_t value) {
  for (int round = 0; round < 2; round++) value = (value ^ value >> 31) * 0x9e3779b97f4a7c15u + 1;
  return value ^ value >> 32;
}

unsigned draw(uint64_t *state, unsigned limit) { return mix(++*state) % limit; }

void raise_to(_Atomic int64_t *value, int64_t least) {
  for (int64_t seen = *value; seen < least && !atomic_compare_exchange_weak(value, &seen, least);) {
  }
}

void beat(pulse_t *pulse) {
  int64_t now = now_ms();
  if (pulse->last_ms && now - pulse->last_ms > STALL_MS) pulse->stalled_until_ms = now;
  pulse->last_ms = now;
}

bool has_stalled_since(pulse_t *pulse, int64_t since_ms) {
  return now_ms() - pulse->last_ms > STALL_MS || pulse->stalled_until_ms >= since_ms;
}
