// Finds the elements of an operand, whatever form it has, and packs them as float32.
#include "cpu/routines/simd.h"

int64_t fw_matrix_bytes(const fw_matrix *matrix, int64_t elements) {
    if (matrix->codes && matrix->codes->format) {
        const fw_block_format *format = &fw_block_formats[fw_format_in(matrix->codes->format)];
        return elements * format->bytes / format->elements;
    }
    return matrix->codes && matrix->codes->table ? elements / 2 : elements * fw_dtype_bytes(matrix->dtype);
}

const char *fw_matrix_element(const fw_matrix *matrix, int64_t row, int64_t column) {
    const char *start = matrix->codes ? (const void *)matrix->codes->codes : matrix->data;
    return start +
           fw_matrix_bytes(matrix, matrix->first + row * matrix->row_stride + column * matrix->column_stride);
}

// A half matrix has a stride of 1 too, unless that dimension has one element.
static void pack(const fw_simd *simd, float *to, int64_t stride, fw_matrix from, int64_t rows,
                 int64_t columns, float *spare) {
    bool is_by_rows = from.column_stride == 1 || (columns == 1 && from.row_stride != 1);
    if (from.places) {
        simd->transpose_to(to, stride, from.places, from.data, from.column_stride, columns, rows);
    } else if (from.dtype == FW_F32 && is_by_rows) {
        simd->copy(to, stride, from.data, from.row_stride, rows, columns);
    } else if (from.dtype == FW_F32) {
        simd->transpose(to, stride, from.data, from.column_stride, columns, rows);
    } else if (is_by_rows) {
        for (int64_t i = 0; i < rows; i++) {
            simd->widen(to + i * stride, fw_matrix_element(&from, i, 0), from.dtype, columns);
        }
    } else {
        for (int64_t j = 0; j < columns; j += simd->tile_columns) {
            int64_t count = FW_MIN(simd->tile_columns, columns - j);
            for (int64_t n = 0; n < count; n++) {
                simd->widen(spare + n * rows, fw_matrix_element(&from, 0, j + n), from.dtype, rows);
            }
            simd->transpose(to + j, stride, spare, rows, count, rows);
        }
    }
}

void fw_pack_float_rows(const fw_simd *simd, const fw_packing_job *job) {
    pack(simd, job->to, job->stride / (int64_t)sizeof(float), *job->from, job->rows, job->columns,
         job->spare);
}

static fw_expansion *expansion_of(const fw_simd *simd, const fw_matrix *matrix) {
    return matrix->codes->format ? simd->expand_format : simd->expand;
}

fw_matrix fw_decode_matrix(const fw_simd *simd, float *to, fw_matrix matrix, int64_t rows, int64_t columns) {
    bool is_by_rows = matrix.column_stride == 1;
    int64_t length = is_by_rows ? columns : rows;
    expansion_of(simd, &matrix)(to, length, matrix.codes, matrix.first, is_by_rows ? rows : columns, length);
    return (fw_matrix){.data = to,
                       .dtype = FW_F32,
                       .row_stride = is_by_rows ? length : 1,
                       .column_stride = is_by_rows ? 1 : length};
}

void fw_pack_float_panel(const fw_simd *simd, const fw_packing_job *job) {
    fw_matrix from = *job->from;
    if (from.codes && from.column_stride == 1) {
        expansion_of(simd, &from)(job->to, job->stride, from.codes, from.first, job->rows, job->columns);
        return;
    }
    from = from.codes ? fw_decode_matrix(simd, job->spare, from, job->rows, job->columns) : from;
    pack(simd, job->to, job->stride, from, job->rows, job->columns, job->spare);
}

// A pack is its panels, one after another. The last one may be narrower.
fw_matrix fw_matrix_corner(const fw_simd *simd, fw_matrix matrix, int64_t row, int64_t column) {
    if (matrix.pack.rows) {
        column += matrix.pack.column;
        int64_t width = FW_MIN(simd->tile_columns, matrix.pack.columns - column);
        const float *panel = (const float *)matrix.data + column * matrix.pack.rows;
        return (fw_matrix){.data = panel + (matrix.pack.row + row) * width,
                           .dtype = FW_F32,
                           .row_stride = width,
                           .column_stride = 1};
    }
    if (matrix.codes) {
        matrix.first += row * matrix.row_stride + column * matrix.column_stride;
    } else {
        matrix.data = fw_matrix_element(&matrix, row, column);
    }
    return matrix;
}

fw_matrix fw_packed_matrix(const fw_array *pack, int64_t row, int64_t column) {
    const int64_t *sizes = pack->sizes + pack->rank - 3;
    int64_t rows = (pack->rank == 4 ? sizes[-1] : 1) * sizes[0] * sizes[1];
    return (fw_matrix){.data = pack->data, .dtype = FW_F32, .pack = {rows, sizes[2], row, column}};
}
