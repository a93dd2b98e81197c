/* All kernels for one instruction set. The build compiles this file once for each, naming it VARIANT. */
#include "attention.h"
#include "experts.h"
#include "layer.h"
#include "linear.h"
#include "move.h"
#include "probe.h"
#include "recurrent.h"
#include "rowwise.h"

#define IMPLEMENTATION(name, job) name,
const struct kernels VARIANT = {EACH_KERNEL(IMPLEMENTATION)};
