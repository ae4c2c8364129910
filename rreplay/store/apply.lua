-- Runs one batch between two markers, if this agent still holds the lease.
-- ARGV: own key, the nonce of the batch before, whether a missing own key may be made again,
--       this batch's nonce, its seal, and its commands by database (msgpack).
-- Users' keys and values only ever arrive as arguments.
local own, previous, may_create, nonce, seal, body = unpack(ARGV)
local call, try = redis.call, redis.pcall
local type, unpack = type, unpack -- locals are faster, and these run for every command

local last = call('hget', own, 'end')
if last ~= previous and (last or may_create == '') then
  return redis.error_reply('FENCED another agent has taken this shard')
end
call('hset', own, 'seal', seal)
if not last then
  -- SWAPDB may have moved it, and a second one would bring that stale copy back.
  local other = 1
  while not try('select', other).err do
    call('del', own)
    other = other + 1
  end
  if other > 1 then call('select', 0) end
end

local MOST_ARGUMENTS = 7000 -- Lua's unpack stops at 8,000
local OVERDUE = '4503599627370495' -- stands in for a deadline that has passed
local MOST_DRIFT_MS, IMMINENT_MS = 5000, 1000
local GUARD_ELEMENTS, CHECK_ELEMENTS, CHECK_BYTES = 128, 1000, 1048576
local WIPED_ELEMENTS, WIPED_MEMBERS, WIPED_BYTES = 128, 1000, 1048576
local db, events, notes = 0, {}, {}
local refused, broken = {}, {} -- by database and key
local moved, moved_pair

local function id(key) return db .. ':' .. key end
local function tell(what, key, a, b) events[#events + 1] = {what, db, key, a, b} end
local function note(command) notes[#notes + 1] = {db, command} end
local function failed(result) return type(result) == 'table' and result.err end
local function text(number) return string.format('%.0f', number) end

local function now_ms()
  local time = call('time')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- A refusal loses nothing if the key already is as the command would have left it.
local function needless(c)
  if c[1] == 'del' then return try('exists', c[2]) == 0 end
  if c[1] ~= '@restore' or #c[3] ~= 1 then return false end
  return try('dump', c[2]) == c[3][1][4] and try('pexpiretime', c[2]) == tonumber(c[4])
end

local function close()
  if db ~= 0 then call('select', 0) end
  -- Marks this point among the keyspace events, which travel on another connection.
  tell('listeners', own, tonumber(try('spublish', own, nonce)) or 0)
  call('hset', own, 'end', nonce, 'at', text(now_ms()), 'notes', cmsgpack.pack(notes))
  if #notes > 0 then call('hdel', own, 'notes') end
end

-- A bare seal is on every local write's way out, and needs none of what follows.
local runs = cmsgpack.unpack(body)
if #runs == 0 then
  close()
  return cmsgpack.pack(events)
end

local CELL_AT = {hincrby = 3, zincrby = 4, ['@zrun'] = 4}

local function fail(command, err)
  broken[id(command[2])] = true
  local inner = command[1] == '@derive' and command[4] or command[3]
  if type(inner) == 'table' and type(inner[1]) == 'string' then err = inner[1] .. ': ' .. err end
  local name = string.lower(command[1])
  note({'@failed', command[2], name, err, CELL_AT[name] and command[CELL_AT[name]]})
end

local function refuse(key)
  if refused[id(key)] then return end
  tell('refused', key)
  note({'@astray', key})
  refused[id(key)] = true
end

-- Runs `name key items...` in as many calls as it takes. The limit is even, so pairs stay together.
local function each_chunk(name, key, items, first)
  local result
  for at = first, #items, MOST_ARGUMENTS do
    result = try(name, key, unpack(items, at, math.min(at + MOST_ARGUMENTS - 1, #items)))
    if failed(result) then break end
  end
  return result
end

local function digest(value) return redis.sha1hex(cmsgpack.pack(value)) end

local function fields_of(list)
  local fields = {}
  for i = 1, #list, 2 do fields[list[i]] = list[i + 1] end
  return fields
end

local function top_of(stream) return fields_of(call('xinfo', 'stream', stream))['last-generated-id'] end

-- Each gives what stands for the value in any encoding: all of it, or its size and ends when large.
local describe = {}

function describe.string(key)
  local size = call('strlen', key)
  return {size, call('getrange', key, 0, CHECK_BYTES)}
end

function describe.list(key, most)
  local size = call('llen', key)
  return {size, call('lrange', key, 0, most), size > most and call('lrange', key, -most, -1) or {}}
end

function describe.zset(key, most)
  local size, ends = call('zcard', key), {}
  for _, range in ipairs(size > most and {{0, most}, {-most, -1}} or {{0, -1}}) do
    for i, item in ipairs(call('zrange', key, range[1], range[2], 'withscores')) do
      ends[#ends + 1] = i % 2 == 0 and (tonumber(item) or item) or item
    end
  end
  return {size, ends}
end

function describe.set(key, most)
  local size = call('scard', key)
  local members = size <= most and call('smembers', key) or {}
  for i, member in ipairs(members) do members[i] = redis.sha1hex(member) end
  table.sort(members)
  return {size, members}
end

function describe.hash(key, most)
  local size, entries = call('hlen', key), {}
  for field, value in pairs(size <= most and fields_of(call('hgetall', key)) or {}) do
    entries[#entries + 1] = digest({field, value})
  end
  table.sort(entries)
  return {size, entries}
end

function describe.stream(key, most)
  local groups = {}
  for i, group in ipairs(call('xinfo', 'groups', key)) do
    local fields = fields_of(group)
    groups[i] = {fields['name'], fields['last-delivered-id'], fields['pending']}
  end
  return {call('xlen', key), top_of(key), groups, call('xrevrange', key, '+', '-', 'count', math.floor(most / 16))}
end

local function fingerprint(key, most)
  local kind = call('type', key).ok
  return digest({kind, call('pexpiretime', key), describe[kind] and describe[kind](key, most) or {}})
end

-- A pop at one end may run while clients push at the other.
local function probe(key, side, count)
  local size = call('type', key).ok == 'list' and call('llen', key) or 0
  if side == '' or size == 0 then return fingerprint(key, GUARD_ELEMENTS), size end
  local ends = side == 'L' and call('lrange', key, 0, count - 1) or call('lrange', key, -count, -1)
  return digest(ends), size
end

-- A list's head, the length of its hidden middle, and its tail; any other value as a payload.
local function content_of(key, depth)
  if call('type', key).ok ~= 'list' then return call('dump', key) or '' end
  local hidden = call('llen', key) - 2 * depth
  if hidden <= 0 then return {call('lrange', key, 0, -1), 0, {}} end
  return {call('lrange', key, 0, depth - 1), hidden, call('lrange', key, -depth, -1)}
end

local special = {}

special['@probe'] = function(c)
  local sum, size = probe(c[2], c[3], c[4])
  tell('probe', c[2], sum .. text(size))
end

special['@guard'] = function(c)
  local sum, size = probe(c[2], c[3], c[4])
  if sum ~= string.sub(c[5], 1, 40) or size < (tonumber(string.sub(c[5], 41)) or 0) then refuse(c[2]) end
end

-- It may also name indexes of a list. They follow the ends, each with its element if it has one.
special['@content'] = function(c)
  local content = content_of(c[2], tonumber(c[3]))
  if c[4] and type(content) == 'table' then
    content[4] = {}
    for i, index in ipairs(c[4]) do content[4][i] = {index, call('lindex', c[2], index) or nil} end
  end
  tell('content', c[2], content, fingerprint(c[2], GUARD_ELEMENTS))
end

special['@scan'] = function(c)
  local found = call('scan', c[3], 'count', 1000)
  tell('scan', c[2], found[1], found[2])
end

local READS_VALUE = {['@snap'] = true, ['@census'] = true, ['@check'] = true, ['@undo'] = true}

special['@note'] = function(c)
  local key, wanted = c[2], c[3]
  local name = wanted[1]
  -- Redis was flushed since the plan, and an empty copy would delete the key everywhere.
  if not last and previous ~= '' and READS_VALUE[name] then return end
  if name == '@snap' then
    if wanted[3] and call('exists', key) == 0 then return end
    note({name, key, call('dump', key) or '', text(call('pexpiretime', key))})
  elseif name == '@census' then
    note({name, key, content_of(key, tonumber(wanted[4])), text(call('pexpiretime', key)), wanted[3]})
  elseif name == '@undo' then
    local payload = call('dump', key)
    note(payload and {'@restore', key, payload, text(call('pexpiretime', key))} or {'del', key})
  elseif name == '@check' then
    note({name, key, fingerprint(key, CHECK_ELEMENTS)})
  elseif name ~= '@doom' then
    note(wanted)
  elseif call('pexpiretime', key) == -1 then
    call('pexpireat', key, wanted[3])
    note({'@expire', key, wanted[3], 'doom'})
  end
end

special['@check'] = function(c)
  if fingerprint(c[2], CHECK_ELEMENTS) ~= c[3] then tell('mismatch', c[2], call('exists', c[2])) end
end

-- A client may just have pushed, moved or popped here. What is left of that tells what to put back.
local room = WIPED_BYTES
local function tell_wiped(key)
  local kind = room > 0 and try('type', key).ok
  local content = kind == 'none' and ''
  if kind == 'list' or (kind == 'zset' and call('zcard', key) <= WIPED_MEMBERS) then
    content = content_of(key, WIPED_ELEMENTS)
  end
  if not content then return end
  room = room - #key - (content == '' and 0 or #cmsgpack.pack(content))
  tell('wiped', key, content)
end

special['del'] = function(c)
  tell_wiped(c[2])
  return try('del', c[2])
end

special['mset'] = function(c)
  if not failed(try(unpack(c))) then return end
  for i = 2, #c, 2 do
    local err = failed(try('set', c[i], c[i + 1]))
    if err then fail({'set', c[i]}, err) end
  end
end

special['@keep'] = function(c) return try('set', c[2], c[3], 'KEEPTTL') end
special['@hkeep'] = function(c)
  for i = 3, #c, 2 do
    local deadline = try('hpexpiretime', c[2], 'FIELDS', 1, c[i]) -- an error where fields have none
    local result = try('hset', c[2], c[i], c[i + 1])
    if failed(result) then return result end
    if (deadline[1] or 0) > 0 then call('hpexpireat', c[2], text(deadline[1]), 'FIELDS', 1, c[i]) end
  end
end
special['@run'] = function(c) return try(unpack(c[3])) end
special['@zrun'] = special['@run']
special['@refuse'] = function(c) return {err = c[3]} end

special['@publish'] = function(c)
  local command = c[3]
  -- The stream carries it back, but inside the echo, so it travels no further.
  try(command[1], command[2], command[3])
end

-- A deadline that has passed takes effect after the batch, or the key's next write would leave a scrap of it.
local overdue, started_ms = {}, nil

-- A mend names the deadline that it expects, and how many commands it has.
local vouched, skipped = {}, 0

special['@unless_renewed'] = function(c)
  local deadline = text(call('pexpiretime', c[2]))
  if deadline == c[3] or deadline == '-2' then
    vouched[id(c[2])] = true
  else
    skipped = tonumber(c[4])
    tell('renewed', c[2], deadline, '')
  end
end

special['@expire'] = function(c)
  started_ms = started_ms or now_ms()
  -- It could end a renewal that nobody has heard of yet, sooner than a mend could put that back.
  if tonumber(c[3]) <= started_ms + IMMINENT_MS and not vouched[id(c[2])] then
    local deadline = call('pexpiretime', c[2])
    if deadline > tonumber(c[3]) and text(deadline) ~= OVERDUE then
      return tell('renewed', c[2], text(deadline), c[3])
    end
  end
  local passed = tonumber(c[3]) <= started_ms
  local result = try('pexpireat', c[2], passed and OVERDUE or c[3])
  if result == 0 and not passed then return {err = 'the key is missing'} end
  if result == 1 and passed then overdue[#overdue + 1] = {db, c[2]} end
  return result
end

local function expire_overdue()
  for _, entry in ipairs(overdue) do
    db = entry[1]
    call('select', db)
    if text(call('pexpiretime', entry[2])) == OVERDUE then call('pexpireat', entry[2], 1) end
  end
end

special['@drift'] = function(c)
  local deadline = call('pexpiretime', c[2])
  local drift = tonumber(c[3]) - deadline
  if deadline >= 0 and drift > 0 and drift <= MOST_DRIFT_MS then return try('pexpireat', c[2], c[3]) end
end

special['@restore'] = function(c)
  if c[5] == '@snap' and refused[id(c[2])] then return end
  tell_wiped(c[2])
  for _, command in ipairs(c[3]) do
    local result = try(unpack(command))
    if failed(result) then return result end
  end
  if tonumber(c[4]) >= 0 then return try('pexpireat', c[2], c[4]) end
end

-- Expiring the key, where deleting it would not, makes this site send a notice for what it wrote itself.
special['@expired'] = function(c)
  local deadline = call('pexpiretime', c[2])
  if deadline >= 0 and deadline <= tonumber(c[3]) then return try('pexpireat', c[2], 1) end
  if deadline ~= -2 then tell('survived', c[2]) end
end

special['@hexpired'] = function(c)
  for i = 3, #c do
    local deadline = try('hpexpiretime', c[2], 'FIELDS', 1, c[i])[1] or -1
    if deadline > now_ms() then tell('survived', c[2]) else try('hdel', c[2], c[i]) end
  end
end

-- A deadline that has passed is left to its origin's `@hexpired`, since a renewal may come first.
special['@hexpire'] = function(c)
  local deadline = tonumber(c[4])
  if try('hexists', c[2], c[3]) == 0 then return {err = 'a field has expired here'} end
  local name, result = deadline < 0 and 'hpersist' or 'hpexpireat'
  if deadline < 0 then result = try(name, c[2], 'FIELDS', 1, c[3]) end
  if deadline > now_ms() then result = try(name, c[2], c[4], 'FIELDS', 1, c[3]) end
  if failed(result) then return {err = name .. ': ' .. result.err} end
end

special['@derive'] = function(c)
  for _, source in ipairs(c[3]) do
    if broken[id(source)] or refused[id(source)] then return {err = 'a key that it reads differs here'} end
  end
  return try(unpack(c[4]))
end
special['@merge'] = special['@derive']

local function guarded(action)
  return function(c)
    if not refused[id(c[2])] then return action(c) end
  end
end

special['@gone'] = guarded(function(c) return try('del', c[2]) end)
special['@evicted'] = guarded(function(c)
  if not c[3] or call('pexpiretime', c[2]) >= 0 then return try('del', c[2]) end
end)
special['@ztake'] = guarded(special['@run'])
special['@ltake'] = special['@ztake']
special['@xtake'] = special['@ztake']
special['@group'] = special['@ztake']

local POP, PUSH = {L = 'lpop', R = 'rpop'}, {L = 'lpush', R = 'rpush'}

special['@pop'] = guarded(function(c)
  local taken = try(POP[c[3]], c[2], c[4])
  if not taken or (not taken.err and #taken < tonumber(c[4])) then refuse(c[2]) end
  return taken
end)

special['@move'] = guarded(function(c)
  local taken = try(POP[c[3]], c[2])
  if type(taken) ~= 'string' then return refuse(c[2]) end
  moved, moved_pair = taken, c[4]
end)

special['@give'] = guarded(function(c)
  if moved_pair ~= c[4] then return refuse(c[2]) end
  moved_pair = nil
  return try(PUSH[c[3]], c[2], moved)
end)

special['@insert'] = function(c)
  local size = try('linsert', c[2], c[3], c[4], c[5])
  if type(size) == 'number' and size <= 0 then return try('rpush', c[2], c[5]) end
  return size
end

-- LREM would search all of a long list for an element that a client has just popped.
special['@drop'] = function(c)
  for _, element in ipairs(c[4]) do
    if call('lpos', c[2], element, 'rank', c[3], 'maxlen', c[5]) then call('lrem', c[2], c[3], element) end
  end
end

-- How many elements lie between an end and this run of them, which is given from the outside in.
local function depth_of(key, side, run, most)
  if #run == 0 then return 0 end
  local at = call('lpos', key, run[1], 'rank', side == 'L' and 1 or -1, 'maxlen', most)
  if not at then return end
  local first = side == 'L' and at or at - #run + 1
  local found = first >= 0 and call('lrange', key, first, first + #run - 1) or {}
  for i = 1, #run do
    if found[side == 'L' and i or #run + 1 - i] ~= run[i] then return end
  end
  return side == 'L' and at or call('llen', key) - 1 - at
end

-- Replaces a run near one or both ends, beneath whatever clients have pushed there since.
special['@reorder'] = function(c)
  local key, depths = c[2], {}
  for i, change in ipairs(c[3]) do
    depths[i] = depth_of(key, change[1], change[2], c[4])
    if not depths[i] then
      tell('disordered', key)
      return refuse(key)
    end
  end
  local deadline = call('pexpiretime', key)
  for i, change in ipairs(c[3]) do
    local side, old, new = unpack(change)
    local taken, inside_out = call(POP[side], key, depths[i] + #old), {}
    for at = #new, 1, -1 do inside_out[#inside_out + 1] = new[at] end
    for at = depths[i], 1, -1 do inside_out[#inside_out + 1] = taken[at] end
    local result = each_chunk(PUSH[side], key, inside_out, 1)
    if failed(result) then return result end
  end
  if deadline >= 0 then call('pexpireat', key, text(deadline)) end
end

-- An id that is taken or passed becomes the next one, so readers that are past it still get the entry.
special['@xadd'] = function(c)
  local result = try('xadd', c[2], unpack(c, 3))
  if type(result) ~= 'table' or not string.find(result.err, 'equal or smaller') then return result end
  return try('xadd', c[2], string.match(top_of(c[2]), '^%d+') .. '-*', unpack(c, 4))
end

special['@top'] = function(c)
  tell('content', c[2], call('type', c[2]).ok == 'stream' and top_of(c[2]) or '0-0', '')
end

-- Entries that clients added after `@top` are carried over the commands between these two.
local lifted
special['@lift'] = function(c) lifted = try('xrange', c[2], '(' .. c[3], '+') end
special['@lower'] = function(c)
  for _, entry in ipairs(lifted) do special['@xadd']({'@xadd', c[2], entry[1], unpack(entry[2])}) end
end

-- An XTRIM that comes late. It names how many entries its origin had not seen, and how many must stay.
special['@trim'] = function(c)
  local key, trim = c[2], c[6]
  local size, added = call('xlen', key), #call('xrange', key, '(' .. c[3], '+')
  local most = size - added - c[5]
  if most <= 0 then return end
  local below
  if trim[3] == 'MAXLEN' then
    below = math.min(most, size - added - c[4] - trim[4])
  else
    local id = string.find(trim[4], '-', 1, true) and trim[4] or trim[4] .. '-0'
    below = id == '0-0' and 0 or #call('xrange', key, '-', '(' .. id, 'count', most)
  end
  if below > 0 then return try('xtrim', key, 'MAXLEN', size - below, unpack(trim, 5)) end
end

special['@notify'] = function(c)
  for _, key in ipairs(c[7]) do
    local name = c[4] .. ':' .. key
    if not (broken[name] or refused[name]) then
      call('xadd', c[2], '*', 'key', key, 'db', c[4], 'origin', c[5], 'timestamp', c[6])
    end
  end
  call('xtrim', c[2], 'maxlen', c[3])
end

local function run_all()
  for _, part in ipairs(runs) do
    local commands = part[2]
    local no_database = part[1] ~= db and failed(try('select', part[1]))
    local selected = db
    db = part[1]
    for i = 1, #commands do
      local command = commands[i]
      local action = special[command[1]]
      local result
      if skipped > 0 then
        skipped = skipped - 1
      elseif no_database and command[1] == '@note' and command[3][1] == '@undo' then
        note({'del', command[2]})
      elseif no_database then
        result = {err = no_database}
      elseif action then
        local ok
        ok, result = pcall(action, command)
        if not ok and not failed(result) then result = {err = tostring(result)} end
      elseif #command > MOST_ARGUMENTS then
        result = each_chunk(command[1], command[2], command, 3)
      else
        result = try(unpack(command))
      end
      if type(result) == 'table' and result.err and (no_database or not needless(command)) then
        fail(command, result.err)
      end
    end
    if no_database then db = selected end
  end
  expire_overdue()
end

-- Whatever happens, the echo must be closed.
try('spublish', own, '') -- the keyspace events from here to the closing mark are this batch's own
local ok, err = pcall(run_all)
close()
if not ok then return redis.error_reply('the apply script failed: ' .. tostring(failed(err) or err)) end
return cmsgpack.pack(events)
