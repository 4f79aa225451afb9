chunked: false # compute each prompt in one step
chunk_size: 512 # the most prompt tokens in one step, unless one prompt alone is longer
