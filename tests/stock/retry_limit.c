/* Loaded before a stock wheel. Stock asks for 7 retries, after which a hardware NIC reports a silent peer.
 * Soft-RoCE takes 7 as "for ever", so this asks for 6. It also shortens each to 17 ms, because stock spins
 * meanwhile, which is slow to emulate. */
#include <dlfcn.h>
#include <infiniband/verbs.h>

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask) {
    struct ibv_qp_attr attributes = *wanted;
    attributes.retry_cnt = 6;
    attributes.timeout = 12;
    __typeof__(ibv_modify_qp) *modify = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_modify_qp");
    return modify(qp, &attributes, mask);
}
