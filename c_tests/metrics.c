// Each link's figures add up to what was moved, through weir.h and through Mooncake's calls.

#include "harness.h"

static bool is_same(const char *one, const char *other) { return one && other ? !strcmp(one, other) : one == other; }

static const weir_figures_t *row_of(const weir_metrics_t *metrics, const char *nic, const char *peer) {
  for (size_t i = 0; i < metrics->row_count; i++) {
    const weir_figures_t *row = metrics->rows[i];
    if (is_same(row->link, link_name) && is_same(row->nic, nic) && is_same(row->peer, peer)) return row;
  }
  FAIL("there is no row for NIC %s and peer %s", nic ? nic : "none", peer ? peer : "none");
}

TEST_BOTH_WAYS(link_nic_and_peer_agree_on_what_moved) {
  node_t *peer = start_pair();
  CHECK_MOVES(new_move(self, peer, op, 32, 4096));
  weir_metrics_t *metrics;
  CHECK_EQ(weir_metrics(engine, &metrics), 0);
  const weir_figures_t *rows[] = {row_of(metrics, NULL, NULL), row_of(metrics, NULL, peer->name),
                                  row_of(metrics, on_rdma() ? "rxe0" : NULL, NULL)};
  for (size_t i = 0; i < COUNT(rows); i++) {
    CHECK_EQ(op == WEIR_READ ? rows[i]->read_bytes : rows[i]->write_bytes, 32 * 4096);
    CHECK_EQ(rows[i]->descriptors, 32);
    CHECK_WITHIN(rows[i]->credits_high_water, 1, 32);
    CHECK_EQ(rows[i]->credits_in_use + rows[i]->bytes_in_flight + rows[i]->failure_count, 0);
    uint64_t transfers = 0;
    for (size_t bucket = 0; bucket <= metrics->latency_bound_count; bucket++) transfers += rows[i]->latency_counts[bucket];
    CHECK_EQ(transfers, 1);
  }
  weir_free(metrics);

  char text[4096];
  CHECK_EQ(showLinks(engine, text, sizeof text, 0), 0);
  CHECK(strstr(text, peer->name) && strstr(text, "because"));
  if (!on_rdma()) return;
  CHECK(strstr(text, op == WEIR_READ ? "131072 read, 0 written" : "0 read, 131072 written"));
  nic_load_stat_t load = {.inflight_bytes = 7};
  size_t count = 0;
  CHECK(getNicLoadStats(engine, &load, &count) == 0 && count == 1 && load.inflight_bytes == 7);
  CHECK(getNicLoadStats(engine, &load, &count) == 0 && !strcmp(load.device_name, "rxe0"));
  CHECK(load.inflight_bytes == 0 && load.ewma_bandwidth_bps > 0);
}

TEST(a_timeout_is_explained_and_counted) {
  node_t *peer = start_pair();
  CHECK_FAILS(move_sync(new_stuck_move(peer, WEIR_READ), 100), WEIR_SYNC_TIMEOUT, peer->name);
  char words[64];
  snprintf(words, sizeof words, " bytes over %s", link_name);
  CHECK_SAYS(words);
  CHECK_SAYS("and was waiting for ");
  weir_metrics_t *metrics;
  CHECK_EQ(weir_metrics(engine, &metrics), 0);
  const weir_figures_t *row = row_of(metrics, NULL, peer->name);
  CHECK(row->failure_count == 1 && !strcmp(row->failures[0].cause, "timeout"));
  CHECK_EQ(row->failures[0].descriptors, counter(self, "descriptors.failed"));
  weir_free(metrics);
  thaw(peer);
}

TEST_ON_STREAMS(text_comes_in_two_formats) {
  start_engine(self, "127.0.0.1");
  weir_text_t *text;
  CHECK_EQ(weir_metrics_text(engine, WEIR_METRICS_JSON, &text), 0);
  CHECK(text->text[0] == '{' && strlen(text->text) == text->length);
  weir_free(text);
  CHECK_EQ(weir_metrics_text(engine, WEIR_METRICS_PROMETHEUS, &text), 0);
  CHECK(strstr(text->text, "\nweir_link_bytes_total{link=\"tcp\",op=\"read\"} 0\n"));
  weir_free(text);
  CHECK_FAILS(weir_metrics_text(engine, 2, &text), -1, "not a format");
  CHECK(text == NULL);
  CHECK_FAILS(weir_metrics_text(engine, WEIR_METRICS_JSON, NULL), -1, "NULL");
  CHECK_FAILS(weir_metrics(engine, NULL), -1, "NULL");
  weir_metrics_t *metrics;
  CHECK_FAILS(weir_metrics(NULL, &metrics), -1, "NULL");
}
