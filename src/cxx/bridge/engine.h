// The state of one mooncake::TransferEngine: starting it, its transports and its topology.
#ifndef WEIR_BRIDGE_ENGINE_H
#define WEIR_BRIDGE_ENGINE_H

#include <cctype>
#include <list>
#include <map>

#include "core.h"
#include "metadata.h"
#include "options.h"
#include "shared_memory.h"
#include "token.h"

#pragma GCC visibility push(hidden)
namespace weir::bridge {

// Holds any name or address.
constexpr size_t kNameBytes = 1024;

class Engine final : public Core {
 public:
  int start(const std::string &metadata, const std::string &name) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (handle.load()) {
      weir_set_last_error("init", "the engine is running already; call freeEngine first");
      return ERR_INVALID_ARGUMENT;
    }
    // Mooncake's Python module starts an engine with no name, just to read its topology.
    const char *own_name = name.empty() && metadata == P2PHANDSHAKE ? "127.0.0.1:0" : c_string(name);
    transfer_engine_t engine = weir_create_transfer_engine(c_string(metadata), own_name, "", 0, 0);
    if (!engine) return ERR_INVALID_ARGUMENT;
    char address[kNameBytes] = "";
    weir_get_local_ip_and_port(engine, address, sizeof address);
    view_ = std::make_shared<View>(engine, address);
    if (int result = install_unasked(engine)) {
      weir_destroy_transfer_engine(engine);
      view_.reset();
      return result;
    }
    if (stops_on_signal_) weir_enable_graceful_shutdown(engine);
    handle.store(engine);
    return 0;
  }

  // The lock also keeps a second caller from returning before the memory is fenced.
  void stop() {
    std::lock_guard<std::mutex> lock(mutex_);
    // In this order, or another thread would take "not running" to mean that its memory is free already.
    weir_destroy_transfer_engine(handle.load());
    handle.store(nullptr);
    view_.reset();
    installed_.clear();
  }

  mooncake::Transport *install(const std::string &protocol, void **args) {
    std::lock_guard<std::mutex> lock(mutex_);
    transfer_engine_t engine = running("installTransport");
    if (!engine) return nullptr;
    if (mooncake::Transport *known = find(protocol)) return known;
    std::string matrix = args && args[0] ? static_cast<const char *>(args[0]) : "";
    if (matrix.empty() && canonical(protocol) == "rdma" && !choose_nics(matrix)) return nullptr;
    return install_with(engine, protocol, matrix);
  }

  mooncake::Transport *transport(const std::string &protocol) const {
    std::lock_guard<std::mutex> lock(mutex_);
    return find(protocol);
  }

  bool has_only(const std::string &protocol) const {
    std::lock_guard<std::mutex> lock(mutex_);
    return installed_.size() == 1 && find(protocol);
  }

  void stop_on_signal() {
    std::lock_guard<std::mutex> lock(mutex_);
    stops_on_signal_ = true;
    if (transfer_engine_t engine = handle.load()) weir_enable_graceful_shutdown(engine);
  }

  std::shared_ptr<View> view() const {
    std::lock_guard<std::mutex> lock(mutex_);
    return view_;
  }

  // As in Mooncake, these are set before the calls that read them, and not beside them.
  bool discovers = false;
  std::string asked_protocol;
  std::vector<std::string> nic_filter;
  const std::shared_ptr<mooncake::Topology> topology = std::make_shared<mooncake::Topology>();
  SharedMemory shared_memory;

 private:
  // Weir ignores letter case and spaces in a protocol.
  static std::string canonical(const std::string &protocol) {
    std::string name;
    for (unsigned char letter : protocol) {
      if (!std::isspace(letter)) name += static_cast<char>(std::tolower(letter));
    }
    return name;
  }

  mooncake::Transport *find(const std::string &protocol) const {
    auto known = installed_.find(canonical(protocol));
    return known == installed_.end() ? nullptr : known->second;
  }

  mooncake::Transport *note_installed(const std::string &protocol) {
    return installed_[canonical(protocol)] = &tokens_.emplace_back(*this, canonical(protocol), view_);
  }

  // Takes the topology from Weir if it uses NICs, for Store to place its memory near them.
  weir_engine_info_t read_back(transfer_engine_t engine) {
    weir_engine_info_t *answer = nullptr;
    if (weir_describe_engine(engine, &answer) != 0) return {};
    Answer<weir_engine_info_t> info(answer);
    if (info->nic_count > 0) topology->parse(info->topology);
    return {info->rpc_port, info->has_tcp, info->nic_count, nullptr};
  }

  // What Mooncake's init installs.
  int install_unasked(transfer_engine_t engine) {
    weir_engine_info_t info = read_back(engine);
    // So far only MC_FORCE_TCP can have installed one.
    if (!info.has_tcp) {
#ifdef USE_ASCEND_DIRECT
      return install_with(engine, "ascend", "") ? 0 : ERR_INVALID_ARGUMENT;
#else
      if (int result = discovers ? weir_auto_install(engine, c_string(with_commas(nic_filter))) : 0)
        return result;
      info = read_back(engine);
      if (const char *why = discovers ? lacking_transport(asked_protocol, info.nic_count > 0) : nullptr) {
        weir_set_last_error("init", why);
        return ERR_INVALID_ARGUMENT;
      }
      if (discovers && is_nvlink(asked_protocol) && !install_with(engine, asked_protocol, ""))
        return ERR_INVALID_ARGUMENT;
#endif
    }
    if (info.has_tcp) note_installed("tcp");
    if (info.nic_count > 0) note_installed("rdma");
    return 0;
  }

  // Store names its NICs only through getLocalTopology()->discover. A choice that found nothing must
  // fail here, because to Weir an empty one means all NICs.
  bool choose_nics(std::string &matrix) {
    bool has_chosen = !topology->getMatrix().empty();
    if (!has_chosen && nic_filter.empty()) return true;
    if (!has_chosen) topology->discover(nic_filter);
    matrix = topology->toString();
    if (!topology->getHcaList().empty()) return true;
    weir_set_last_error("installTransport",
                        "none of the chosen RDMA devices is usable; check their names against `ibv_devices`");
    return false;
  }

  mooncake::Transport *install_with(transfer_engine_t engine, const std::string &protocol,
                                    std::string matrix) {
    void *args[] = {matrix.empty() ? nullptr : matrix.data(), nullptr};
    if (!weir_install_transport(engine, c_string(protocol), args)) return nullptr;
    read_back(engine);
    return note_installed(protocol);
  }

  mutable std::mutex mutex_;
  std::shared_ptr<View> view_;
  bool stops_on_signal_ = false;
  std::map<std::string, Token *> installed_;
  // Callers keep their addresses, even past freeEngine.
  std::list<Token> tokens_;
};

inline Engine &state(const std::shared_ptr<mooncake::TransferEngineImpl> &impl) {
  return *stowed<Engine>(impl);
}

}  // namespace weir::bridge
#pragma GCC visibility pop

#endif
