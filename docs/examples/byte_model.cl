// The forward and backward passes of byte_model.py. A work-item takes 16 adjacent columns.

// hidden = relu(the sum of one embedding for each byte of the context)
kernel void embed(global float16 *hidden, global const float16 *embeddings, global const uchar *bytes) {
    const size_t column = get_global_id(0), row = get_global_id(1);
    float16 sum = 0;
    for (int k = 0; k < CONTEXT; k++) {
        sum += embeddings[(k * 256 + bytes[row * CONTEXT + k]) * (HIDDEN / 16) + column];
    }
    hidden[row * (HIDDEN / 16) + column] = fmax(sum, 0);
}

// c = a b, where the strides say how a lies in memory.
kernel void multiply(
    global float16 *c, global const float *a, global const float16 *b,
    int row_stride, int inner_stride, int inner
) {
    const size_t column = get_global_id(0), row = get_global_id(1), columns = get_global_size(0);
    float16 sum = 0;
    for (int k = 0; k < inner; k++) {
        sum += a[row * row_stride + k * inner_stride] * b[k * columns + column];
    }
    c[row * columns + column] = sum;
}

kernel void transpose(global float *to, global const float *from) {
    const size_t column = get_global_id(0), row = get_global_id(1);
    to[row * get_global_size(0) + column] = from[column * get_global_size(1) + row];
}

// Adds to the embeddings' gradient. One work-item owns each position, so none collide.
kernel void embed_backward(
    global float16 *d_embeddings, global const float16 *d_hidden, global const float16 *hidden,
    global const uchar *bytes, int rows
) {
    const size_t column = get_global_id(0), k = get_global_id(1);
    for (int row = 0; row < rows; row++) {
        const size_t at = row * (HIDDEN / 16) + column;
        const size_t embedding = (k * 256 + bytes[row * CONTEXT + k]) * (HIDDEN / 16) + column;
        d_embeddings[embedding] += hidden[at] > 0 ? d_hidden[at] : 0;
    }
}
