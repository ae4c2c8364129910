-- Runs before the apply script in a Cluster. Commands on a moving slot would fail one by one, so the whole
-- batch is refused unless the slots in ARGV[7] all belong to this master and none of them is migrating.
-- A slot may also have gone and come back with frames run on it, which shows only in the epoch, ARGV[8].
if ARGV[7] then
  local MOVING = 'BUSY slots are moving to another shard'
  local epoch, mine = string.match(redis.call('cluster', 'nodes'), 'myself,[^\n]* (%d+) %a*connected([^\n]*)')
  if ARGV[8] ~= '' and ARGV[8] ~= epoch then return redis.error_reply(MOVING) end
  local firsts, lasts, moving = {}, {}, {}
  for first, last in string.gmatch(mine, ' (%d+)%-?(%d*)') do
    firsts[#firsts + 1], lasts[#lasts + 1] = tonumber(first), tonumber(last) or tonumber(first)
  end
  for slot in string.gmatch(mine, '%[(%d+)%->') do moving[#moving + 1] = tonumber(slot) end
  local at = 1
  for first, last in string.gmatch(ARGV[7], '(%d+)%-(%d+)') do
    first, last = tonumber(first), tonumber(last)
    while lasts[at] and lasts[at] < first do at = at + 1 end
    local whole = lasts[at] and firsts[at] <= first and last <= lasts[at]
    for _, slot in ipairs(moving) do whole = whole and (slot < first or slot > last) end
    if not whole then return redis.error_reply(MOVING) end
  end
end
