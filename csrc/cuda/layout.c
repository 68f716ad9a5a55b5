#include "cuda/layout.h"

#include <string.h>

#include "base/sizes.h"

/* A transposed array is read in tiles, so that each cache line is fetched once. */
#define TILE_ROWS 32
#define TILE_COLUMNS 8

void hw_layout_init_flat(hw_layout *layout, const void *data, size_t size) {
    layout->data = data;
    layout->size = layout->run = size;
    layout->axes = 0;
}

void hw_layout_init(hw_layout *layout, const void *data, size_t item_size, int dimensions,
                    const int64_t *shape, const int64_t *strides) {
    hw_layout_init_flat(layout, data, item_size);
    for (int i = dimensions - 1; i >= 0; i--) {
        size_t count = (size_t)shape[i];
        int inner = layout->axes - 1;
        layout->size *= count;
        if (count == 1)
            continue;
        if (inner < 0 && strides[i] == (int64_t)layout->run) {
            layout->run *= count;
        } else if (inner >= 0 &&
                   (uint64_t)strides[i] == (uint64_t)layout->steps[inner] * layout->counts[inner]) {
            layout->counts[inner] *= count;
        } else {
            layout->counts[layout->axes] = count;
            layout->steps[layout->axes++] = strides[i];
        }
    }
    if (layout->size == 0)
        hw_layout_init_flat(layout, data, 0);
}

static const char *address_of_run(const hw_layout *layout, size_t index) {
    const char *address = layout->data;
    for (int axis = 0; axis < layout->axes; axis++) {
        address += (int64_t)(index % layout->counts[axis]) * layout->steps[axis];
        index /= layout->counts[axis];
    }
    return address;
}

typedef struct {
    size_t rows, columns;
    int64_t row_step, column_step;
} grid;

static inline void copy_grid_of(size_t run, char *out, const char *in, grid g) {
    size_t width = g.rows > 1 && g.row_step == (int64_t)run ? TILE_COLUMNS : g.columns;
    for (size_t first = 0; first < g.columns; first += width) {
        size_t end = hw_smaller(first + width, g.columns);
        for (size_t row = 0; row < g.rows; row++) {
            const char *from = in + (int64_t)row * g.row_step;
            char *to = out + row * g.columns * run;
            for (size_t column = first; column < end; column++)
                memcpy(to + column * run, from + (int64_t)column * g.column_step, run);
        }
    }
}

/* Passing a constant size lets the compiler turn each memcpy into one load and one store. */
static void copy_grid(size_t run, char *out, const char *in, grid g) {
    switch (run) {
    case 1:
        copy_grid_of(1, out, in, g);
        break;
    case 2:
        copy_grid_of(2, out, in, g);
        break;
    case 4:
        copy_grid_of(4, out, in, g);
        break;
    case 8:
        copy_grid_of(8, out, in, g);
        break;
    default:
        copy_grid_of(run, out, in, g);
    }
}

/* Returns the largest block of rows and columns that starts at run `index` and has at most `limit`
 * runs. */
static grid grid_at(const hw_layout *layout, size_t index, size_t limit) {
    size_t width = layout->counts[0], column = index % width;
    grid g = {1, hw_smaller(width - column, limit), 0, layout->steps[0]};
    if (layout->axes > 1 && g.columns == width) {
        size_t rows_left = layout->counts[1] - index / width % layout->counts[1];
        g.rows = hw_smaller(hw_smaller(rows_left, limit / width), TILE_ROWS);
        g.row_step = layout->steps[1];
    }
    return g;
}

void hw_layout_gather(const hw_layout *layout, size_t offset, size_t size, char *out) {
    size_t run = layout->run;
    while (size > 0) {
        size_t index = offset / run, into_run = offset % run, copied;
        const char *in = address_of_run(layout, index);
        if (layout->axes == 0 || into_run > 0 || size < run) {
            copied = hw_smaller(run - into_run, size);
            memcpy(out, in + into_run, copied);
        } else {
            grid g = grid_at(layout, index, size / run);
            copy_grid(run, out, in, g);
            copied = g.rows * g.columns * run;
        }
        out += copied;
        offset += copied;
        size -= copied;
    }
}
