// The tiles of a grouped matmul, for the tiled kernels. Only the device knows where the groups end, so each
// block first lists them in its shared memory. It follows tile.cu, and needs
//
//     GROUPS         How many there are. The rows past the last are one more, whose tiles are blank.
//     LIST_OFFSET    Where in shared memory the list lies.
//
// A group's tiles begin at its first row. The last ones load rows of the groups after it, and do not store
// them.
struct group_start {
    int row;
    u32 tile_row;
};

INLINE group_start *group_starts() {
    return (group_start *)(shared_memory + LIST_OFFSET);
}

INLINE u32 count_tiles(const problem &p) {
    return group_starts()[GROUPS + 1].tile_row * p.tile_columns;
}

// Whatever `ends` holds, the groups follow each other and share out exactly the rows that there are.
INLINE void list_groups(const problem &p, int lane) {
    enum { HEIGHT = ROWS * BLOCKS_ABREAST };
    group_start carried = {};
    if (lane == 0) {
        group_starts()[0] = carried;
    }
    int given[GROUPS / 32 + 1];
    UNROLLED for (int n = 0; n <= GROUPS / 32; n++) {
        given[n] = 32 * n + lane < GROUPS ? p.ends[32 * n + lane] : p.rows;
    }
    UNROLLED for (int n = 0; n <= GROUPS / 32; n++) {
        int end = min(max(given[n], carried.row), p.rows);
        UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
            end = max(end, __shfl_up_sync(~0U, end, distance));
        }
        int before = __shfl_up_sync(~0U, end, 1);
        u32 tile_rows = (u32)(end - (lane ? before : carried.row) + HEIGHT - 1) / HEIGHT;
        UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
            u32 earlier = __shfl_up_sync(~0U, tile_rows, distance);
            tile_rows += lane >= distance ? earlier : 0;
        }
        tile_rows += carried.tile_row;
        if (32 * n + lane <= GROUPS) {
            group_starts()[32 * n + lane + 1] = {end, tile_rows};
        }
        carried = {__shfl_sync(~0U, end, 31), __shfl_sync(~0U, tile_rows, 31)};
    }
}

INLINE bool find_tiles(const problem &p, u32 number) {
    if (threadIdx.x < 32) {
        list_groups(p, threadIdx.x);
    }
    __syncthreads();
    return number < count_tiles(p);
}

// All the tiles of a group come together, so that its matrix comes from memory once.
INLINE tile locate(const problem &p, u32 number, int rank = 0) {
    const group_start *starts = group_starts();
    int group = 0;
    UNROLLED for (int count = GROUPS + 1; count > 1; count -= count / 2) {
        group += starts[group + count / 2].tile_row * p.tile_columns <= number ? count / 2 : 0;
    }
    group_start own = starts[group], next = starts[group + 1];
    tile t = locate_among(p, next.tile_row - own.tile_row, number - own.tile_row * p.tile_columns, rank);
    return {0, own.row + t.row, t.column, t.sibling, next.row, group};
}

INLINE bool is_blank(tile t) {
    return t.matrix == GROUPS;
}

#define fw_matmul fw_grouped
