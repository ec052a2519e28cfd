// Rewrites each query on its way to the theme's search worker, to match hooks/search.py's index.
(() => {
  const BRITISH = {neighbor: "neighbour", color: "colour", center: "centre", gray: "grey"};
  const exactFirst = word => ` ${word}^20 ${word} `;  // a plain word also matches longer ones
  const lastTwo = name => name.replace(/^graphattn\./i, "ga.").split(".").slice(-2).join(".");

  const rewrite = query => query
    .replace(/\b(neighbor|color|center|gray)(?=(hood)?s?\b)/gi, word => BRITISH[word.toLowerCase()])
    .replace(/\b(top[- ]k|k-nn)\b/gi, word => exactFirst(word.replace(/[- ]/, "\u2011")))
    .replace(/^\s*\w+\s*$/, word => exactFirst(word.trim()))
    .replace(/\b[a-z]\w*(\.[a-z]\w*)+/gi, name => exactFirst(lastTwo(name)))
    .replace(/(?:^|\s)(?:--?|[–—])([a-z][\w-]*)/gi,
             (_, flag) => exactFirst(`--${flag}`.replaceAll("-", "\u2011")));

  const post = Worker.prototype.postMessage;
  Worker.prototype.postMessage = function (message, ...rest) {
    const isQuery = typeof message?.data === "string";
    post.call(this, isQuery ? {...message, data: rewrite(message.data)} : message, ...rest);
  };

  // A preview gets its plain hyphens back, so that a flag works when it is pasted.
  const results = document.querySelector(".md-search-result__list");
  new MutationObserver(() => {
    const texts = document.createTreeWalker(results, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) texts.currentNode.data = texts.currentNode.data.replaceAll("\u2011", "-");
  }).observe(results, {childList: true, subtree: true});
})();
