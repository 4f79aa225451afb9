model: granite-docling
input: {path: notices, format: images}
steps:
  pages:
    sampling: {max_tokens: 4096, stop_on_repeat: 256}
    output: {parse: true}
  documents:
    sql: |
      SELECT regexp_replace(id, '#\d+$', '') AS file, count(*) AS pages,
        count(*) FILTER (finish_reason != 'stop') AS incomplete_pages,
        string_agg(text, E'\n\n' ORDER BY input.page) AS text
      FROM pages GROUP BY ALL ORDER BY file
output: {format: csv, report: true}
