defaults: [smollm2-360m, _self_]

path: PaddlePaddle/PaddleOCR-VL # reads one block of a page, prompted with OCR:, Table Recognition: or Formula Recognition:
