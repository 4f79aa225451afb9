chunked: false # compute each prompt in one step
chunk_size: null # the most prompt tokens in one step, unless one prompt alone is longer; null: chosen for the device
