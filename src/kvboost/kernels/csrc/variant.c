/* All kernels for one instruction set. The build compiles this file once for each, naming it VARIANT. */
#include "attention.h"
#include "dense.h"
#include "linear.h"
#include "move.h"
#include "probe.h"
#include "rowwise.h"

const struct kernels VARIANT = {linear, rms_norm, silu, attend, dense, move, sum_groups, shift_groups, probe};
