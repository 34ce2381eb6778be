/* Preloaded into mooncake_master, whose metadata server listens on 0.0.0.0 whatever host it is given. */
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *address, socklen_t length) {
    struct sockaddr_in narrowed;
    if (address->sa_family == AF_INET) {
        narrowed = *(const struct sockaddr_in *)address;
        narrowed.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        address = (const struct sockaddr *)&narrowed;
    }
    return (int)syscall(SYS_bind, socket, address, length);
}
