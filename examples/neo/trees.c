/* Two decision stumps, behind the interface of an XGBoost model that Neo compiled. */
#include <stddef.h>

typedef union {
  int missing; /* -1 where the row has no value */
  float value;
} Cell;

static int is_below(Cell cell, float threshold) {
  return cell.missing == -1 || cell.value < threshold;
}

size_t get_num_feature(void) { return 2; }

size_t get_num_output_group(void) { return 1; }

float predict(Cell *row, int margin) {
  return (is_below(row[0], 5) ? 0.25f : 0.5f) + (is_below(row[1], 1) ? 0 : 0.25f);
}
