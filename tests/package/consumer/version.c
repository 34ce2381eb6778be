#include <stdio.h>
#include <weir.h>

int main(void) { return puts(weir_version()) < 0; }
